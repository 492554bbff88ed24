// What random test data is made from.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>

#include "machine.h"
#include "quant/layout.h"

namespace humming {

using emulator::minifloat_value, emulator::narrow, emulator::widen;

inline std::mt19937 generator;
inline int below(int end) { return generator() % end; }
inline double between(double low, double high) { return low + (high - low) * std::ldexp(generator(), -32); }
inline int one_of(std::initializer_list<int> values) { return values.begin()[below(values.size())]; }

// Writes a code into a stream whose words lie `stride` apart.
inline void put_code(uint32_t* stream, int stride, int bits, int index, int code) {
  for (int bit = 0, at = index * bits; bit < bits; ++bit, ++at)
    stream[at / 32 * stride] |= (code >> bit & 1u) << at % 32;
}

}  // namespace humming
