#include "bench/check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace humming::bench {
namespace {

constexpr int kSampledTokens = 32;
constexpr double kDeviations = 7;  // a sum of independent roundings strays further less than once in 10^10

// Rounding changes a number by at most this share of it.
double unit_of(FloatType dtype) { return dtype == FloatType::kFloat16 ? 0x1p-11 : 0x1p-8; }

// Of the difference between two roundings, each uniform within `unit`.
double variance_of(double unit) { return 2 * unit * unit / 3; }

// The deviation of the two back ends' difference, as a share of the outputs' root mean square. Terms have random signs,
// so their errors add in squares, as they do themselves. A bound for the worst case would exceed a layer's outputs.
double relative_noise(const Workload& work) {
  const InputFormat& input = work.format.input;
  const double unit = unit_of(work.format.dtype);
  // A weight is rounded once, or twice with a float zero point. FP8 tensor cores instead cut each term to the 14 bits
  // of a sum of up to 128, which stays below 32 terms in size.
  const double product =
      input.is_fp8() ? variance_of(0x1p-8) : variance_of(unit) * (1 + (work.format.zero_point == ZeroPoint::kFloat));
  if (work.kind != Kind::kMoe) return std::sqrt(product);
  // The gate counts twice, for SiLU's slope; then come up and down. Hidden values are rounded, again after a rotation,
  // and so are the routes' terms. An int8 step is e4m3's where the largest hidden value is 16 times the typical one.
  const double requantized = !input.is_quantized() ? 0 : variance_of(input.type == InputType::kE5m2 ? 0x1p-3 : 0x1p-4);
  return std::sqrt(4 * product + 3 * variance_of(unit) + requantized);
}

void compare_token(const Workload& work, int token, const char* got, const char* expected, size_t width) {
  const auto at = [&](const char* row, size_t column) -> double { return load_float(work.format.dtype, row, column); };
  double squares = 0, error_squares = 0;
  for (size_t column = 0; column < width; ++column) {
    squares += std::pow(at(expected, column), 2);
    error_squares += std::pow(at(got, column) - at(expected, column), 2);
  }
  const double size = std::sqrt(squares / width), error = std::sqrt(error_squares / width);
  if (!(size > 0 && std::isfinite(size))) {
    throw std::runtime_error(
        concat("cannot check: this format's scales give token ", token, " outputs of size ", size));
  }
  const double noise = relative_noise(work) * size, last_rounding = 2 * unit_of(work.format.dtype);
  for (size_t column = 0; column < width; ++column) {
    const double bound = kDeviations * noise + last_rounding * std::abs(at(expected, column));
    if (std::abs(at(got, column) - at(expected, column)) <= bound) continue;
    throw std::runtime_error(concat("wrong result: y[", token, ", ", column, "] is ", at(got, column), ", not ",
                                    at(expected, column), " +- ", bound));
  }
  if (error <= 2 * noise + last_rounding * size) return;
  throw std::runtime_error(concat("wrong result: token ", token, " is off by ", error / size, " of its size"));
}

// The first, the last, and some between.
std::vector<int> sample_of(const std::vector<int>& all) {
  if (std::ssize(all) <= kSampledTokens) return all;
  std::vector<int> sample{all.front(), all.back()};
  std::sample(all.begin() + 1, all.end() - 1, std::back_inserter(sample), kSampledTokens - 2, std::mt19937());
  return sample;
}

Bytes first_result(Device& device, const Staged& staged) {
  Bytes result(staged.result_bytes);
  device.run(staged.jobs[0]);
  device.copy(result.data(), staged.result, result.size());
  return result;
}

}  // namespace

Staged stage_and_check(const Case& source, Device& device, int m, bool rotate) {
  const Workload& work = source.work;
  const bool exact = work.kind == Kind::kQuantize || work.kind == Kind::kRepack;
  std::vector<int> all(m);
  std::iota(all.begin(), all.end(), 0);
  // One scale for the whole tensor ties a token's result to all the others.
  const std::vector<int> sample = exact || work.format.input.scale == InputScale::kTensor ? all : sample_of(all);
  CpuDevice cpu;
  const Bytes expected = first_result(cpu, source.stage(cpu, m, sample, false));
  const Staged staged = source.stage(device, m, all, rotate);
  const Bytes got = first_result(device, staged);

  if (exact) {
    const auto [ours, theirs] = std::ranges::mismatch(got, expected);
    if (ours == got.end()) return staged;
    throw std::runtime_error(
        concat("wrong result: byte ", ours - got.begin(), " is ", +uint8_t(*ours), ", not ", +uint8_t(*theirs)));
  }
  const size_t width = got.size() / 2 / m;
  const uint16_t infinity = encode_half(work.format.dtype, INFINITY);
  const auto* first = reinterpret_cast<const uint16_t*>(got.data());
  const size_t bad =
      std::find_if(first, first + m * width, [=](uint16_t y) { return (y & 0x7fff) >= infinity; }) - first;
  if (bad < m * width) {
    throw std::runtime_error(
        concat("wrong result: y[", bad / width, ", ", bad % width, "] is unwritten or not finite"));
  }
  for (size_t at = 0; at < sample.size(); ++at) {
    compare_token(work, sample[at], &got[2 * sample[at] * width], &expected[2 * at * width], width);
  }
  return staged;
}

}  // namespace humming::bench
