from benchmarks.hlo_counts import Kernel, step_kernels

# In the form of XLA's own text, with few enough bytes to count by hand.
PROGRAM = """
%one_row (all: f32[100,8], at: s32[]) -> f32[1,8] {
  %all = f32[100,8]{1,0} parameter(0)
  %at = s32[] parameter(1)
  ROOT %row = f32[1,8]{1,0} dynamic-slice(%all, %at, %at), dynamic_slice_sizes={1,8}
}

%body (state: (f32[100,8], s32[], bf16[4,8])) -> (f32[100,8], s32[], bf16[4,8]) {
  %state = (f32[100,8]{1,0}, s32[], bf16[4,8]{1,0}) parameter(0)
  %table = f32[100,8]{1,0} get-tuple-element(%state), index=0
  %step = s32[] get-tuple-element(%state), index=1
  %x = bf16[4,8]{1,0} get-tuple-element(%state), index=2
  %read = f32[1,8]{1,0} fusion(%table, %step), kind=kLoop, calls=%one_row
  %conv = (bf16[4,8]{1,0}, u8[0]{0}) custom-call(%x, %read), custom_call_target="__cudnn$convForward"
  %y = bf16[4,8]{1,0} get-tuple-element(%conv), index=0
  ROOT %next = (f32[100,8]{1,0}, s32[], bf16[4,8]{1,0}) tuple(%table, %step, %y)
}

ENTRY %main (first: (f32[100,8], s32[], bf16[4,8])) -> (f32[100,8], s32[], bf16[4,8]) {
  %first = (f32[100,8]{1,0}, s32[], bf16[4,8]{1,0}) parameter(0)
  %outside = (f32[100,8]{1,0}, s32[], bf16[4,8]{1,0}) copy(%first)
  ROOT %chain = (f32[100,8]{1,0}, s32[], bf16[4,8]{1,0}) while(%outside), body=%body
}
"""


def test_a_step_counts_what_it_reads_and_writes():
    assert step_kernels(PROGRAM) == [Kernel("read", 32 + 4 + 32), Kernel("conv", 64 + 32 + 64)]
