// The only code of a convolution that touches the images in memory: pixels on their way into and out of cache.

template <Activation kActivation>
JAXPURE_INLINE void read_vector(const Normalized& in, Index at, Index channel, Index count, float* to) {
  Vector value = load(in.x + at, count);
  if (in.gain) value = value * load(in.gain + channel, count) + load(in.shift + channel, count);
  store(to, activate<kActivation>(value));
}

template <Activation kActivation>
void read_as(const Normalized in, Index channels, Index image, Index first, Index pixels, float* to, Index stride) {
  for (Index pixel = first; pixel < first + pixels; ++pixel, to += stride) {
    const Index at = pixel * channels, affine = image * channels;
    for (Index c = channels / kPanel * kPanel; c < padded(channels); c += kLanes) store(to + c, Vector{});
    Index c = 0;
    for (; c + kLanes <= channels; c += kLanes) read_vector<kActivation>(in, at + c, affine + c, kLanes, to + c);
    if (c < channels) read_vector<kActivation>(in, at + c, affine + c, channels - c, to + c);
  }
}

// Normalise and activate `pixels` pixels, from the image's pixel `first` on, into rows that are `stride` apart.
void read_pixels(const Convolution& p, Index image, Index first, Index pixels, float* to, Index stride) {
  const auto read = p.input.activation == Activation::kSilu   ? read_as<Activation::kSilu>
                    : p.input.activation == Activation::kRelu ? read_as<Activation::kRelu>
                    : p.input.activation == Activation::kGelu ? read_as<Activation::kGelu>
                                                              : read_as<Activation::kNone>;
  read(p.input, p.channels_in, image, image * p.height * p.width + first, pixels, to, stride);
}

// The output channels of a task, and where their sums over the current strip go.
struct Slice {
  Index first, channels;
  float *sums, *second_sums;
};

template <bool kBackward, Activation kActivation>
JAXPURE_INLINE void write_vector(const Convolution& p, const Slice& slice, Index image, Index pixel, Index c,
                                 Index count, Vector value) {
  const Index channel = slice.first + c, at = pixel * p.channels_out + channel;
  const Index affine = image * p.channels_out + channel;
  Vector factor;
  if (kBackward) {
    factor = p.primal.x ? load(p.primal.x + at, count) : Vector{};
    const Vector gain = p.primal.gain ? load(p.primal.gain + affine, count) : splat(1);
    const Vector shift = p.primal.gain ? load(p.primal.shift + affine, count) : Vector{};
    value = slope<kActivation>(factor * gain + shift, value * p.scale);
    store(p.output + at, value * gain, count);
  } else {
    if (p.gain) value *= load(p.gain + channel, count);
    if (p.bias) value += load(p.bias + affine, count);
    if (p.residual) value += load(p.residual + at, count);
    factor = value = activate<kActivation>(value * p.scale);
    store(p.output + at, value, count);
  }
  store(slice.sums + c, load(slice.sums + c) + value);
  store(slice.second_sums + c, load(slice.second_sums + c) + value * factor);
}

// By value, so that the compiler knows that no store changes the problem.
template <bool kBackward, Activation kActivation>
void write_as(const Convolution p, const Slice slice, Index image, Index first, Index pixels, const float* from,
              Index stride) {
  for (Index pixel = first; pixel < first + pixels; ++pixel, from += stride) {
    Index c = 0;
    for (; c + kLanes <= slice.channels; c += kLanes) {
      write_vector<kBackward, kActivation>(p, slice, image, pixel, c, kLanes, load(from + c));
    }
    if (c < slice.channels) {
      write_vector<kBackward, kActivation>(p, slice, image, pixel, c, slice.channels - c, load(from + c));
    }
  }
}

// Finish convolved pixels as `Convolution` says, store them, and add them to the slice's sums.
void write_pixels(const Convolution& p, const Slice& slice, Index image, Index first, Index pixels, const float* from,
                  Index stride) {
  const auto forward = p.relu ? write_as<false, Activation::kRelu> : write_as<false, Activation::kNone>;
  const auto backward = p.primal.activation == Activation::kSilu   ? write_as<true, Activation::kSilu>
                        : p.primal.activation == Activation::kRelu ? write_as<true, Activation::kRelu>
                        : p.primal.activation == Activation::kGelu ? write_as<true, Activation::kGelu>
                                                                   : write_as<true, Activation::kNone>;
  (p.backward ? backward : forward)(p, slice, image, image * p.height * p.width + first, pixels, from, stride);
}
