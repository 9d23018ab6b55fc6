// Runs the CPU kernels on odd shapes, at every vector width and on buffers of exactly the right size, for a sanitiser
// to watch. Results must match a direct convolution in double precision, and be the same however the work is divided.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "widths.cc"

using namespace jaxpure;
using Floats = std::vector<float>;

std::mt19937 generator(0);

Index pick(std::vector<Index> choices) { return choices[generator() % choices.size()]; }

Floats draw(Index size) {
  Floats values(size);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// The activation's value, or its slope.
double activated(const Normalized& in, Index at, Index channel, bool slope) {
  const double x = in.gain ? double(in.x[at]) * in.gain[channel] + in.shift[channel] : in.x[at];
  const double sigmoid = 1 / (1 + std::exp(-x));
  if (in.activation == Activation::kSilu) return slope ? sigmoid * (1 + x * (1 - sigmoid)) : x * sigmoid;
  if (in.activation == Activation::kGelu) {
    const double below = std::erfc(-x / std::sqrt(2.)) / 2;
    return slope ? below + x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI) : x * below;
  }
  if (in.activation == Activation::kRelu && x <= 0) return 0;
  return slope ? 1 : x;
}

// The output, then the sums.
std::vector<double> directly(const Convolution& p, const Floats& kernel) {
  const Index in = p.channels_in, out = p.channels_out, reach = p.winograd, pixels = p.images * p.height * p.width;
  const Index taps = p.winograd ? 9 : 1;
  std::vector<double> input(pixels * in), results((pixels + 2 * p.images) * out);
  for (Index at = 0; at < pixels * in; ++at) {
    input[at] = activated(p.input, at, at / in / (p.height * p.width) * in + at % in, false);
  }
  for (Index at = 0; at < pixels * out; ++at) {
    const Index k = at % out, x = at / out % p.width, y = at / out / p.width % p.height;
    const Index image = at / out / p.width / p.height, channel = image * out + k;
    double value = 0;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index v = y + tap / 3 - reach, u = x + tap % 3 - reach;
      if (v < 0 || v >= p.height || u < 0 || u >= p.width) continue;
      for (Index c = 0; c < in; ++c) {
        const Index weight = p.backward ? ((taps - 1 - tap) * out + k) * in + c : (tap * in + c) * out + k;
        value += kernel[weight] * input[((image * p.height + v) * p.width + u) * in + c];
      }
    }
    double factor;
    if (p.backward) {
      value *= p.scale * activated(p.primal, at, channel, true), factor = p.primal.x[at];
      results[at] = value * (p.primal.gain ? p.primal.gain[channel] : 1);
    } else {
      value = (value * p.gain[k] + p.bias[channel] + p.residual[at]) * p.scale;
      results[at] = factor = value = p.relu ? std::max(value, 0.) : value;
    }
    results[(pixels + 2 * image) * out + k] += value;
    results[(pixels + 2 * image + 1) * out + k] += value * factor;
  }
  return results;
}

Floats by_kernel(Convolution p, int lanes, Index threads) {
  const Plan plan(p, threads);
  Floats output(p.images * p.height * p.width * p.channels_out, NAN), sums(2 * p.images * p.channels_out, NAN);
  Floats strip_sums(strip_sums_size(p, plan), NAN);
  p.output = output.data(), p.sums = sums.data();
  Floats shared(plan.shared_size(), NAN);
  for (Index unit = 0; plan.shares_weights() && unit < plan.units; ++unit) {
    tasks_for(lanes).pack(p, plan.columns(unit, plan.units), plan.shared(shared.data()));
  }
  for (Index task = plan.tasks(); task-- > 0;) {
    Floats scratch(Scratch(p, plan).size, NAN);  // Whatever is read before it is written spoils the result.
    tasks_for(lanes).convolve(p, plan, task, shared.data(), scratch.data(), strip_sums.data());
  }
  add_strip_sums(p, plan, strip_sums.data());
  output.insert(output.end(), sums.begin(), sums.end());
  return output;
}

bool close(const Floats& ours, const std::vector<double>& expected, Index first, Index last) {
  double largest = 1;
  for (Index at = first; at < last; ++at) largest = std::max(largest, std::abs(expected[at]));
  for (Index at = first; at < last; ++at) {
    if (!(std::abs(ours[at] - expected[at]) <= 1e-5 * largest)) return false;
  }
  return true;
}

bool convolution_agrees() {
  Convolution p = {};
  p.images = pick({1, 2, 5}), p.height = pick({1, 2, 3, 4, 5, 9}), p.width = pick({1, 3, 4, 6, 13, 67});
  p.channels_in = pick({1, 3, 8, 16, 17, 35, 83}), p.channels_out = pick({1, 3, 7, 16, 33, 48, 70});
  p.winograd = pick({0, 1, 1}), p.backward = pick({0, 1}), p.relu = pick({0, 1}), p.scale = 0.7f;
  const Index in = p.channels_in, out = p.channels_out, pixels = p.images * p.height * p.width;
  const Floats x = draw(pixels * in), in_gain = draw(p.images * in), in_shift = draw(p.images * in);
  const Floats other = draw(pixels * out), out_gain = draw(p.images * out), bias = draw(p.images * out);
  const Floats kernel = draw((p.winograd ? 9 : 1) * in * out), gain = draw(out);
  const auto normalized = [](const Floats& x, const Floats& gain, const Floats& shift) {
    const auto activation = Activation(pick({0, 1, 2, 3}));
    return pick({0, 1}) ? Normalized{x.data(), gain.data(), shift.data(), activation}
                        : Normalized{x.data(), nullptr, nullptr, activation};
  };
  p.input = normalized(x, in_gain, in_shift), p.primal = normalized(other, out_gain, bias);
  p.kernel = kernel.data(), p.gain = gain.data(), p.bias = bias.data(), p.residual = other.data();

  const std::vector<double> expected = directly(p, kernel);
  for (int lanes : {4, 8, 16}) {
    const Floats ours = by_kernel(p, lanes, 1);
    const bool right = close(ours, expected, 0, pixels * out) && close(ours, expected, pixels * out, ours.size());
    if (!right || ours != by_kernel(p, lanes, pick({2, 3, 7, 64}))) return false;
  }
  return true;
}

Floats by_kernel(Attention p, int lanes, Index threads) {
  Floats output(p.images * p.positions * p.heads * p.width * (p.pass == Pass::kBackward ? 3 : 1), NAN);
  p.output = output.data();
  p.divide_among(threads);
  for (Index task = p.tasks(); task-- > 0;) tasks_for(lanes).attend(p, task, Floats(p.scratch_size(), NAN).data());
  return output;
}

// The widths are compared with each other. test_attention.py compares one of them with PyTorch.
bool attention_agrees() {
  Attention p = {pick({1, 3}), pick({1, 5, 16, 49, 70}), pick({1, 2}), pick({1, 7, 16, 33, 64}), Pass(pick({0, 1, 2}))};
  const Index size = p.images * p.positions * p.heads * p.width;
  const Floats qkv = draw(3 * size), change = draw(p.pass == Pass::kTangent ? 3 * size : size);
  p.qkv = qkv.data(), p.change = change.data();
  p.heads_first = pick({0, 1}), p.scale = 1 / std::sqrt(float(p.width)), p.biases = pick({0, 1, p.heads});
  const Floats bias = draw(p.biases * p.positions * p.positions);
  p.bias = p.biases ? bias.data() : nullptr;
  const Floats narrowest = by_kernel(p, 4, 1);
  for (int lanes : {4, 8, 16}) {
    const Floats ours = by_kernel(p, lanes, 1);
    const bool right = close(ours, {narrowest.begin(), narrowest.end()}, 0, ours.size());
    if (!right || ours != by_kernel(p, lanes, pick({2, 3, 7, 64}))) return false;
  }
  return true;
}

// Whether all widths give the same. test_token_layers.py compares one of them with PyTorch.
template <typename Problem, typename Run>
bool widths_agree(Problem p, Run Tasks::*run, Index size) {
  std::vector<double> narrowest;
  for (int lanes : {4, 8, 16}) {
    Floats output(size, NAN);
    p.output = output.data();
    for (Index task = p.tasks(); task-- > 0;) (tasks_for(lanes).*run)(p, task, Floats(p.scratch_size(), NAN).data());
    if (lanes == 4) narrowest.assign(output.begin(), output.end());
    if (!close(output, narrowest, 0, size)) return false;
  }
  return true;
}

bool layer_norm_agrees() {
  LayerNorm p = {pick({1, 3, 65}), pick({1, 5, 16, 37}), Pass(pick({0, 1, 2})), 0.1f};
  const Floats x = draw(p.rows * p.width), change = draw(x.size()), scale = draw(p.width), bias = draw(p.width);
  p.x = x.data(), p.change = change.data(), p.scale = scale.data(), p.bias = bias.data();
  return widths_agree(p, &Tasks::normalize, x.size());
}

bool depthwise_agrees() {
  const auto axis = [] {
    return Axis{pick({1, 4, 19}), pick({1, 8, 18}), pick({1, 2, 3}), pick({1, 2}),
                pick({-1, 0, 3}), pick({1, 3}),     pick({1, 2})};
  };
  Depthwise p = {pick({1, 2}), pick({1, 7, 16, 101}), axis(), axis()};
  const Floats x = draw(p.images * p.down.size * p.across.size * p.channels);
  const Floats kernel = draw(p.taps() * p.channels), bias = draw(p.channels);
  p.x = x.data(), p.kernel = kernel.data(), p.bias = pick({0, 1}) ? bias.data() : nullptr;
  return widths_agree(p, &Tasks::convolve_depthwise, p.images * p.down.out_size * p.across.out_size * p.channels);
}

bool slope_agrees() {
  Slope p = {pick({1, 2}), pick({1, 7}), pick({1, 5, 16, 131})};
  const Index rows = p.images * p.channels, size = rows * p.pixels;
  const Floats x = draw(size), cotangent = draw(size), of_x = draw(size);
  const Floats gain = draw(rows), shift = draw(rows), of_gain = draw(rows), of_shift = draw(rows);
  p.x = x.data(), p.gain = gain.data(), p.shift = shift.data(), p.cotangent = cotangent.data();
  if (pick({0, 1})) p.of_x = of_x.data(), p.of_gain = of_gain.data(), p.of_shift = of_shift.data();
  std::vector<double> narrowest;
  for (int lanes : {4, 8, 16}) {
    Floats to_x(size, NAN), to_cotangent(p.of_x ? size : 0, NAN), all(2 * rows, NAN);
    p.to_x = to_x.data(), p.to_cotangent = to_cotangent.data(), p.sums = all.data();
    for (Index task = p.tasks(); task-- > 0;) tasks_for(lanes).take_slope(p, task, nullptr);
    for (const Floats& images : {to_x, to_cotangent}) all.insert(all.end(), images.begin(), images.end());
    if (lanes == 4) narrowest.assign(all.begin(), all.end());
    if (!close(all, narrowest, 0, all.size())) return false;
  }
  return true;
}

int main(int, char** arguments) {
  const int cases = std::atoi(arguments[1]);
  for (int index = 0; index < cases; ++index) {
    if (!convolution_agrees()) return std::printf("convolution %d differs\n", index), 1;
    if (!attention_agrees()) return std::printf("attention %d differs\n", index), 1;
    if (!layer_norm_agrees()) return std::printf("layer norm %d differs\n", index), 1;
    if (!depthwise_agrees()) return std::printf("depthwise convolution %d differs\n", index), 1;
    if (!slope_agrees()) return std::printf("slope %d differs\n", index), 1;
  }
  std::printf("%d cases agree\n", cases);
}
