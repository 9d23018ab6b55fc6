// The kernels as XLA custom calls. An operand without elements is left out.

#include "job.h"
#include "pages.h"
#include "widths.h"

namespace jaxpure {
namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Images = ffi::BufferR4<ffi::F32>;

const Tasks& tasks() {
  static const Tasks widest = tasks_for(widest_lanes());
  return widest;
}

ffi::Future misfit() { return failure(ffi::Error::InvalidArgument("The operands do not fit each other")); }

// Collects a convolution's operands, and notes any of the wrong size.
struct Call {
  Convolution p = {};
  bool fits = true;

  Call(Images input, Images kernel, ffi::Result<Images> output, ffi::Result<Floats> sums, float scale) {
    const auto sides = input.dimensions(), shape = kernel.dimensions();
    p.images = sides[0], p.height = sides[1], p.width = sides[2];
    p.channels_in = sides[3], p.channels_out = output->dimensions()[3];
    p.winograd = shape[0] == 3;
    p.input.x = input.typed_data();
    p.kernel = operand(kernel, shape[0] * shape[0] * p.channels_in * p.channels_out);
    p.output = operand(*output, output_size());
    p.sums = operand(*sums, 2 * p.images * p.channels_out);
    p.scale = scale;
    fits = fits && p.kernel && p.output && p.sums && shape[0] == shape[1] && (p.winograd || shape[0] == 1);
    fits = fits && std::minmax(shape[2], shape[3]) == std::minmax(p.channels_in, p.channels_out);
  }

  Index output_size() const { return p.images * p.height * p.width * p.channels_out; }

  template <typename Buffer>
  float* operand(Buffer buffer, Index size) {
    if (buffer.element_count() == 0) return nullptr;
    fits = fits && Index(buffer.element_count()) == size;
    return buffer.typed_data();
  }

  Normalized normalized(const float* x, Floats gain, Floats shift, Index channels, std::int32_t activation) {
    const Index size = p.images * channels;
    fits = fits && gain.element_count() == shift.element_count();
    return {x, operand(gain, size), operand(shift, size), Activation{activation}};
  }

  ffi::Future run(ffi::ThreadPool pool) {
    if (!fits) return misfit();
    const Index pixels = std::max<Index>(64, p.images * p.height * p.width);  // A lone tile still reads all weights.
    const Index threads = threads_for(pool, pixels * padded(p.channels_in) * padded(p.channels_out) * (1 + p.winograd));
    const Plan plan(p, threads);
    prefer_large_pages(p.output, output_size());
    std::shared_ptr<Memory> memory = borrow_memory();
    float* const shared = memory->reserve(plan.shared_size() + strip_sums_size(p, plan));
    if (!shared) return failure(no_memory());
    float* const sums = shared + plan.shared_size();

    const auto pack = [p = p, plan, shared](Index unit) {
      tasks().pack(p, plan.columns(unit, plan.units), plan.shared(shared));
    };
    const auto convolve = [p = p, plan, shared, sums](Index task, float* scratch) {
      tasks().convolve(p, plan, task, shared, scratch, sums);
    };
    auto finish = [p = p, plan, sums, memory = std::move(memory)] { add_strip_sums(p, plan, sums); };
    const Index units = plan.shares_weights() ? plan.units : 0;
    return start({plan.tasks(), Scratch(p, plan).size, convolve, std::move(finish), units, pack}, pool, threads);
  }
};

ffi::Future forward(ffi::ThreadPool pool, Images x, Images kernel, Floats in_gain, Floats in_shift, Floats gain,
                    Floats bias, Floats residual, ffi::Result<Images> output, ffi::Result<Floats> sums,
                    std::int32_t activation, float scale, bool relu) {
  Call call(x, kernel, output, sums, scale);
  Convolution& p = call.p;
  p.input = call.normalized(p.input.x, in_gain, in_shift, p.channels_in, activation);
  p.gain = call.operand(gain, p.channels_out);
  p.bias = call.operand(bias, p.images * p.channels_out);
  p.residual = call.operand(residual, call.output_size());
  p.relu = relu;
  return call.run(pool);
}

ffi::Future backward(ffi::ThreadPool pool, Images cotangent, Images kernel, Floats gain, Floats shift, Floats primal,
                     Floats primal_gain, Floats primal_shift, ffi::Result<Images> output,
                     ffi::Result<Floats> sums, std::int32_t activation, float scale) {
  Call call(cotangent, kernel, output, sums, scale);
  Convolution& p = call.p;
  p.backward = true;
  p.input = call.normalized(p.input.x, gain, shift, p.channels_in, 0);
  p.primal = call.normalized(call.operand(primal, call.output_size()), primal_gain, primal_shift, p.channels_out,
                             activation);
  return call.run(pool);
}

// Run the tasks of a problem that needs no preparation.
template <typename Problem>
ffi::Future run(void (*each)(const Problem&, Index, float*), const Problem& p, ffi::Result<Floats> output,
                ffi::ThreadPool pool, Index threads) {
  prefer_large_pages(output->typed_data(), output->element_count());
  const auto task = [=](Index task, float* scratch) { each(p, task, scratch); };
  return start({p.tasks(), p.scratch_size(), task, [] {}}, pool, threads);
}

Index size_of(Floats buffer) { return buffer.element_count(); }
const float* or_null(Floats buffer) { return size_of(buffer) ? buffer.typed_data() : nullptr; }

ffi::Future attention(ffi::ThreadPool pool, Floats qkv, Floats change, Floats bias, ffi::Result<Floats> output,
                      std::int32_t which, bool heads_first, float scale) {
  const auto sides = qkv.dimensions();
  if (sides.size() != 5 || !size_of(qkv) || sides[2 + heads_first] != 3) return misfit();
  Attention p = {sides[0], sides[1], sides[3 - heads_first], sides[4], Pass{which},
                 qkv.typed_data(), change.typed_data(), output->typed_data(), heads_first, scale, or_null(bias)};
  p.biases = size_of(bias) / (p.positions * p.positions);
  const Index size = p.images * p.positions * p.heads * p.width;
  const Index given = p.pass == Pass::kForward ? 0 : p.pass == Pass::kTangent ? 3 * size : size;
  const Index made = p.pass == Pass::kBackward ? 3 * size : size;
  if (size_of(change) != given || size_of(*output) != made || size_of(bias) != p.biases * p.positions * p.positions) {
    return misfit();
  }
  const Index threads = threads_for(pool, 2 * size * p.positions);
  p.divide_among(threads);
  return run(tasks().attend, p, output, pool, threads);
}

ffi::Future layer_norm(ffi::ThreadPool pool, Floats x, Floats change, Floats scale, Floats bias,
                       ffi::Result<Floats> output, std::int32_t which, float epsilon) {
  const Index size = size_of(x), width = size_of(scale);
  const bool fits = size && width && x.dimensions().size() && x.dimensions().back() == width && size_of(bias) == width;
  if (!fits || size_of(*output) != size || size_of(change) != (Pass{which} == Pass::kForward ? 0 : size)) {
    return misfit();
  }
  const LayerNorm p = {size / width,        width,              Pass{which},       epsilon, x.typed_data(),
                       change.typed_data(), scale.typed_data(), bias.typed_data(), output->typed_data()};
  return run(tasks().normalize, p, output, pool, threads_for(pool, 32 * size));
}

// `geometry` holds the stride, padding, spread and dilation, each for both axes.
ffi::Future depthwise(ffi::ThreadPool pool, Floats x, Floats kernel, Floats bias, ffi::Result<Floats> output,
                      ffi::Span<const std::int64_t> geometry) {
  const auto in = x.dimensions(), out = output->dimensions(), taps = kernel.dimensions();
  if (in.size() != 4 || out.size() != 4 || taps.size() != 4 || geometry.size() != 8) return misfit();
  const auto axis = [&](int i) {
    return Axis{in[1 + i], out[1 + i], taps[i], geometry[i], geometry[2 + i], geometry[4 + i], geometry[6 + i]};
  };
  const Depthwise p = {in[0], in[3], axis(0), axis(1), x.typed_data(), kernel.typed_data(), or_null(bias),
                       output->typed_data()};
  const bool fits = out[0] == p.images && out[3] == p.channels && size_of(kernel) == p.taps() * p.channels;
  if (!fits || !size_of(*output) || (p.bias && size_of(bias) != p.channels)) return misfit();
  return run(tasks().convolve_depthwise, p, output, pool, threads_for(pool, size_of(*output) * (16 + p.taps())));
}

ffi::Future slope(ffi::ThreadPool pool, Floats x, Floats gain, Floats shift, Floats cotangent, Floats of_x,
                  Floats of_gain, Floats of_shift, ffi::Result<Floats> to_x, ffi::Result<Floats> to_cotangent,
                  ffi::Result<Floats> sums) {
  const auto sides = x.dimensions();
  if (sides.size() != 4 || !size_of(x)) return misfit();
  const Index size = size_of(x), rows = sides[0] * sides[3], second = size_of(of_x) > 0;
  const bool images_fit = size_of(cotangent) == size && size_of(*to_x) == size && size_of(of_x) == second * size &&
                          size_of(*to_cotangent) == second * size;
  const bool rows_fit = size_of(gain) == rows && size_of(shift) == rows && size_of(*sums) == 2 * rows &&
                        size_of(of_gain) == second * rows && size_of(of_shift) == second * rows;
  if (!images_fit || !rows_fit) return misfit();
  const Slope p = {sides[0], sides[1] * sides[2], sides[3],
                   x.typed_data(), gain.typed_data(), shift.typed_data(), cotangent.typed_data(),
                   or_null(of_x), or_null(of_gain), or_null(of_shift),
                   to_x->typed_data(), to_cotangent->typed_data(), sums->typed_data()};
  return run(tasks().take_slope, p, to_x, pool, threads_for(pool, 64 * size));
}

auto three_operands() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>(); }

auto attention_binding() {
  return three_operands().Ret<Floats>().Attr<std::int32_t>("which").Attr<bool>("heads_first").Attr<float>("scale");
}

auto layer_norm_binding() {
  return three_operands().Arg<Floats>().Ret<Floats>().Attr<std::int32_t>("which").Attr<float>("epsilon");
}

auto depthwise_binding() { return three_operands().Ret<Floats>().Attr<ffi::Span<const std::int64_t>>("geometry"); }

auto slope_binding() {
  auto operands = three_operands().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>();
  return std::move(operands).Ret<Floats>().Ret<Floats>().Ret<Floats>();
}

auto convolution_binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Images>()
      .Arg<Images>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Ret<Images>()
      .Ret<Floats>()
      .Attr<std::int32_t>("activation")
      .Attr<float>("scale");
}

}  // namespace
}  // namespace jaxpure

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_forward, jaxpure::forward, jaxpure::convolution_binding().Attr<bool>("relu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_backward, jaxpure::backward, jaxpure::convolution_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_attention, jaxpure::attention, jaxpure::attention_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_layer_norm, jaxpure::layer_norm, jaxpure::layer_norm_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_depthwise, jaxpure::depthwise, jaxpure::depthwise_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpure_slope, jaxpure::slope, jaxpure::slope_binding());
extern "C" int jaxpure_lanes() { return jaxpure::widest_lanes(); }
#pragma GCC visibility pop
