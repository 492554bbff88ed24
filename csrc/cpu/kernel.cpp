// Decodes a strip of a packed tile into an fp32 panel that stays in L1, then multiplies every token by that panel.
//
// A vector runs across row pairs, so a strip is one vector of even rows and one of odd rows. Each output is then a
// plain sum along k in its own element, and nothing is ever added across a vector or across tokens. Marlin's layout has
// a decoder of its own, and pairs its rows in its own way.
//
// This file is compiled with several instruction sets. It must not use an inline function that could be emitted as a
// shared symbol, such as the standard library's: the linker might keep the AVX-512 copy for everyone.
#include "cpu/kernel.h"

#include <utility>

#include "quant/marlin.h"
#include "quant/numbers.h"

namespace humming {
namespace {

// kTileTokens tokens take two accumulator registers each.
#if defined(__AVX512F__)
constexpr int kWidth = 16, kTileTokens = 12;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kTileTokens = 6;
#elif defined(__aarch64__)
constexpr int kWidth = 4, kTileTokens = 8;
#else
constexpr int kWidth = 4, kTileTokens = 5;
#endif
constexpr int kStrips = kRowPairs / kWidth, kMaxGroups = kBlockK / 16;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));
using Bytes = uint8_t __attribute__((vector_size(kWidth)));
using Strip = Floats[2];  // even rows, odd rows

template <class Vector>
Vector load(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof(vector));
  return vector;
}

Floats to_floats(Words small) { return __builtin_convertvector(Ints(small), Floats); }

// Elements kFirst, kFirst + 2, ... of a followed by b.
template <int kFirst, int... kIndex>
Words every_other(Words a, Words b, std::integer_sequence<int, kIndex...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kIndex + kFirst)...);
#else
  return __builtin_shuffle(a, b, Words{(2 * kIndex + kFirst)...});
#endif
}

// Turns kWidth records of kWords words each into one vector for each word of a record.
template <int kWords>
inline __attribute__((always_inline)) void transpose(Words (&vectors)[kWords]) {
  HUMMING_UNROLL
  for (int stage = 1; stage < kWords; stage *= 2) {
    Words next[kWords];
    HUMMING_UNROLL
    for (int at = 0; at < kWords / 2; ++at) {
      constexpr auto kElements = std::make_integer_sequence<int, kWidth>{};
      next[at] = every_other<0>(vectors[2 * at], vectors[2 * at + 1], kElements);
      next[at + kWords / 2] = every_other<1>(vectors[2 * at], vectors[2 * at + 1], kElements);
    }
    HUMMING_UNROLL
    for (int at = 0; at < kWords; ++at) vectors[at] = next[at];
  }
}

// ---- Decoding -------------------------------------------------------------------------------------------------

struct StripGroups {
  Strip scales[kMaxGroups];  // relative to the row's base
  Strip zeros[kMaxGroups];
};

template <int kGroups>
void load_byte_scales(const Format& format, const uint8_t* records, Words (&pairs)[kMaxGroups]) {
  // A folded scale becomes a bfloat16. That of a group of zeros may be any byte, and must only stay finite.
  const auto widen = [&](Words byte) {
    return format.folded ? ((byte & 15) + 127) << 7 : widen_byte_scale(format, byte);
  };
  Words words[kGroups / 2];
  memcpy(words, records, sizeof(words));
  transpose(words);
  for (int group = 0; group < kGroups; ++group) {
    const Words bytes = words[group / 2] >> (group % 2 * 16);
    pairs[group] = widen(bytes & 0xff) | widen(bytes >> 8 & 0xff) << 16;
  }
}

void decode_groups(const Format& format, const uint32_t* packed, int first_pair, StripGroups& groups) {
  const TileLayout layout = tile_layout(format);
  const auto* bytes = reinterpret_cast<const uint8_t*>(packed);
  const int row = 2 * first_pair;
  Words scale_pairs[kMaxGroups];
  if (layout.scale_bytes == 1) {
    (layout.group == 16 ? load_byte_scales<8> : load_byte_scales<4>)(format, bytes + layout.scale_at(row, 0),
                                                                     scale_pairs);
  }
  // In two factors, because 2^-127 is subnormal.
  const float unscale = power_of_two(1 - scale_exponent(format));
  for (int group = 0; group < layout.groups(); ++group) {
    if (layout.scale_bytes == 2) scale_pairs[group] = load<Words>(bytes + layout.scale_at(row, group));
    if (layout.scale_bytes == 4) {
      Words words[2];
      memcpy(words, bytes + layout.scale_at(row, group), sizeof(words));
      transpose(words);
      memcpy(groups.scales[group], words, sizeof(words));
    }
    for (int odd = 0; odd < 2; ++odd) {
      Floats &scale = groups.scales[group][odd], &zero = groups.zeros[group][odd];
      if (layout.scale_bytes == 0) {
        scale = Floats{} + 1;
      } else if (!format.input.is_quantized()) {
        scale = decode_half<Floats>(format.dtype, scale_pairs[group] >> 16 * odd) * unscale * 0.5f;
      } else if (layout.scale_bytes != 4) {
        scale = decode_half<Floats>(exact_scale_type(format.scale_type), scale_pairs[group] >> 16 * odd);
      }
      const uint8_t* zeros = bytes + layout.zero_at(row, group);
      if (format.zero_point == ZeroPoint::kNone) {
        zero = Floats{} + float(1 << (format.bits - 1));
      } else if (format.zero_point == ZeroPoint::kInteger) {
        zero = to_floats(__builtin_convertvector(load<Shorts>(zeros), Words) >> 8 * odd & 0xff);
      } else {
        zero = decode_half<Floats>(format.dtype, load<Words>(zeros) >> 16 * odd);
      }
    }
  }
}

// Loads the vector that starts at a lane's word `first_word`, for the four lanes of each of the strip's row pairs.
template <int kBits, bool kBytes, int kVectorWords>
void load_vector(const uint32_t* packed, int first_pair, int first_word, Words (&lanes)[4][2 * kBits]) {
  constexpr int kRecord = 4 * kVectorWords;
  Words vectors[kRecord];
  HUMMING_UNROLL
  for (int at = 0; at < kRecord; ++at) {
    const unsigned pair = first_pair + at * kWidth / kRecord;
    vectors[at] = load<Words>(packed + code_word_index(kBytes, kBits, pair / 8, pair % 8 * 4, first_word) +
                              at * kWidth % kRecord);
  }
  transpose(vectors);
  HUMMING_UNROLL
  for (int at = 0; at < kRecord; ++at) lanes[at / kVectorWords][first_word + at % kVectorWords] = vectors[at];
}

template <int kBits, bool kFloat, bool kBytes>
__attribute__((flatten)) void decode_strip(const Format& format, const uint32_t* packed, int first_pair,
                                           const StripGroups& groups, Strip* __restrict panel) {
  Words lanes[4][2 * kBits];
  constexpr int kVectorWords = kBytes && kBits == 8 ? 1 : 4;
  for (int word = 0; word + kVectorWords <= 2 * kBits; word += kVectorWords)
    load_vector<kBits, kBytes, kVectorWords>(packed, first_pair, word, lanes);
  if constexpr (kBits % 2) load_vector<kBits, kBytes, 2>(packed, first_pair, 2 * kBits - 2, lanes);

  const Minifloat minifloat{format.exponent_bits, kBits - 1 - format.exponent_bits};
  const int group_shift = __builtin_ctz(tile_layout(format).group);
  const Coding coding = has_codings(kBytes, kBits) ? coding_of(format) : Coding::kHalves;
  for (int half = 0; half < 2; ++half) {
    for (int t = 0; t < 4; ++t) {
      Words words[field_bits(kBits)] = {};
      HUMMING_UNROLL
      for (int word = 0; word < kBits; ++word) words[word] = decode_word(coding, kBits, lanes[t][half * kBits + word]);
      expand_words<kBits>(words);
      HUMMING_UNROLL
      for (int at = 0; at < 32; ++at) {
        const int index = at / 2, odd = at % 2, group = (half * kHalfK + index / 4 * 16) >> group_shift;
        const CodePlace field = code_place(kBytes, field_bits(kBits), lane_column(kBytes, 0, index), odd);
        const Words code = words[field.word] >> field.shift;
        const Floats value =
            kFloat ? minifloat.decode<Floats>(code) : to_floats(code & ((1u << kBits) - 1)) - groups.zeros[group][odd];
        panel[half * kHalfK + lane_column(kBytes, t, index)][odd] = value * groups.scales[group][odd];
      }
    }
  }
}

void decode_packed(const PackedWeight& weight, int row_block, int k_block, int first_pair, Strip* panel) {
  const Format& format = weight.format;
  const int64_t index = int64_t{row_block} * weight.shape.k_blocks + k_block;
  const uint32_t* packed = weight.tiles + index * (tile_layout(format).bytes() / 4);
  StripGroups groups;
  decode_groups(format, packed, first_pair, groups);
  with_code_layout(format, [&](auto bits, auto bytes) {
    constexpr int kBits = decltype(bits)::value;
    constexpr bool kBytes = decltype(bytes)::value;
    (format.is_float() ? decode_strip<kBits, kBits >= 3, kBytes>
                       : decode_strip<kBits, false, kBytes>)(format, packed, first_pair, groups, panel);
  });
}

// ---- Decoding Marlin's layout ---------------------------------------------------------------------------------

HUMMING_HOST_DEVICE constexpr int marlin_row(int pair, int later) { return pair % 4 * kMmaRows + pair / 4 + 8 * later; }

// A strip's values in one line of a plane. Those of its later rows lie 16 bits up; other bits are unspecified.
template <int kBits>
Words load_marlin_pairs(const void* plane, int64_t first_value, int first_pair) {
  const uint32_t* words = static_cast<const uint32_t*>(plane) + first_value * kBits / 32 + first_pair * kBits / 16;
  if constexpr (kBits == 16) return load<Words>(words);
  Words pairs, shifts;
  HUMMING_UNROLL
  for (int pair = 0; pair < kWidth; ++pair) {
    const FieldPlace place = marlin_group_place(kBits, marlin_row(pair, 0));
    pairs[pair] = words[place.word];
    shifts[pair] = place.shift;
  }
  return pairs >> shifts;
}

// A lone scale for each row, and a global scale, are left to marlin_factor.
void load_marlin_scales(const PackedWeight& weight, int row_block, int first_pair, int group, Strip& scales) {
  const Format& format = weight.format;
  const bool exists = group >= 0 && group < weight.marlin.groups;
  if (!exists || weight.marlin.groups == 1) {
    scales[0] = scales[1] = Floats{} + (exists ? 1 : quiet_nan());
    return;
  }
  const int64_t first = int64_t{group} * weight.shape.n + row_block * kBlockRows;
  const bool is_wide = format.scale_type == format.dtype;
  const Words pairs = (is_wide ? load_marlin_pairs<16> : load_marlin_pairs<8>)(weight.marlin.scales, first, first_pair);
  for (int later = 0; later < 2; ++later) {
    const Words bits = pairs >> 16 * later, byte = bits & 0xff;
    if (is_wide) {
      scales[later] = decode_half<Floats>(format.dtype, bits) * float(power_of_two(-marlin_log2_excess(format)));
    } else if (format.scale_type == FloatType::kE4m3) {
      scales[later] = decode_half<Floats>(FloatType::kFloat16, byte << 7) / 128;
    } else {
      scales[later] = bit_cast<Floats>(byte << 23 | (byte == 0 || byte == 0xff ? Words{} + (1 << 22) : Words{}));
    }
  }
}

template <int kBits>
void load_marlin_zeros(const PackedWeight& weight, int row_block, int first_pair, int group, Strip& zeros) {
  const int64_t first = int64_t{group} * weight.shape.n + row_block * kBlockRows;
  const bool is_float = weight.format.zero_point == ZeroPoint::kFloat;
  const Words pairs =
      (is_float ? load_marlin_pairs<16> : load_marlin_pairs<kBits>)(weight.marlin.zeros, first, first_pair);
  for (int later = 0; later < 2; ++later) {
    const Words bits = pairs >> 16 * later;
    zeros[later] = is_float ? decode_half<Floats>(weight.format.dtype, bits) : to_floats(bits & ((1u << kBits) - 1));
  }
}

template <int kBits, bool kFloat>
__attribute__((flatten)) void decode_marlin(const PackedWeight& weight, int row_block, int k_block, int first_pair,
                                            Strip* __restrict panel) {
  constexpr int kPairWords = kBits / 4, kLines = kBlockK / kLineColumns;
  constexpr Minifloat kMinifloat = kBits == 4 ? Minifloat{2, 1} : Minifloat{4, 3};
  const int first_column = k_block * kBlockK, lines = weight.shape.k - first_column < kBlockK ? kLines / 2 : kLines;
  Words lanes[kLines][4][kPairWords];
  for (int line = 0; line < lines; ++line) {
    const uint32_t* words = weight.tiles + (int64_t{k_block} * kLines + line) * weight.shape.n * kBits / 2 +
                            marlin_code_place(kBits, row_block * kBlockRows + first_pair / 4, 0).word;
    HUMMING_UNROLL
    for (int at = 0; at < kWidth; ++at) {  // the four tiles of lane 4g + t lie together
      constexpr int kBytes = 16 * kPairWords;
      memcpy(reinterpret_cast<char*>(lanes[line][at % 4]) + at / 4 * kBytes, words + at * kBytes / 4, kBytes);
    }
  }

  const int group_size = weight.format.group_size ? weight.format.group_size : kBlockK;
  const Floats middle = Floats{} + float(1 << (kBits - 1));
  Strip scales = {Floats{} + 1, Floats{} + 1}, zeros = {middle, middle};
  for (int line = 0; line < lines; ++line) {
    if (line * kLineColumns % group_size == 0 && !weight.marlin.group_index) {
      const int group = weight.format.group_size ? (first_column + line * kLineColumns) / group_size : 0;
      load_marlin_scales(weight, row_block, first_pair, group, scales);
      if (weight.marlin.zeros) load_marlin_zeros<kBits>(weight, row_block, first_pair, group, zeros);
    }
    for (int t = 0; t < 4; ++t) {
      transpose(lanes[line][t]);
      HUMMING_UNROLL
      for (int at = 0; at < 8; ++at) {
        const int later = at % 2, column = at / 4 * 8 + at / 2 % 2;
        const FieldPlace field = marlin_code_place(kBits, 8 * later, column);
        const Words code = lanes[line][t][field.word] >> field.shift;
        const Floats value =
            kFloat ? kMinifloat.decode<Floats>(code) : to_floats(code & ((1u << kBits) - 1)) - zeros[later];
        panel[line * kLineColumns + 2 * t + column][later] = value * scales[later];
      }
    }
  }
  memset(panel + lines * kLineColumns, 0, (kLines - lines) * kLineColumns * sizeof(Strip));

  for (int column = 0; weight.marlin.group_index && column < lines * kLineColumns; ++column) {
    const int32_t* group = weight.marlin.group_index + first_column + column;
    if (column == 0 || group[0] != group[-1]) load_marlin_scales(weight, row_block, first_pair, *group, scales);
    for (int later = 0; later < 2; ++later) panel[column][later] *= scales[later];
  }
}

// What multiplies a row's sums.
float marlin_factor(const PackedWeight& weight, int row) {
  const MarlinTensors& rest = weight.marlin;
  const double excess = power_of_two(marlin_log2_excess(weight.format));
  if (rest.global_scale) return load_float(rest.global_type, rest.global_scale, 0) / excess;
  return rest.groups == 1 ? load_float(weight.format.dtype, rest.scales, marlin_channel_place(row)) / excess : 1;
}

// ---- Multiplying ----------------------------------------------------------------------------------------------

// Each k-block is summed on its own before it joins the accumulator, which keeps the rounding error of a long K small.
template <int kTokens>
__attribute__((noinline)) void multiply_tile(const Strip* panel, const float* x, Strip* acc) {
  Strip partial[kTokens] = {};
#pragma GCC unroll 2
  for (int column = 0; column < kBlockK; ++column) {
    const Floats even = panel[column][0], odd = panel[column][1];
    HUMMING_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      partial[token][0] += even * x[token * kBlockK + column];
      partial[token][1] += odd * x[token * kBlockK + column];
    }
  }
  HUMMING_UNROLL
  for (int at = 0; at < 2 * kTokens; ++at) acc[at / 2][at % 2] += partial[at / 2][at % 2];
}

using BlockAccumulator = Strip[kStrips][kChunkTokens];

template <FloatType kDtype>
void write_outputs(const GemmProblem& problem, const TokenChunk& chunk, int first_row, const BlockAccumulator& acc) {
  const int rows_left = problem.weight.shape.n - first_row, rows = rows_left < kBlockRows ? rows_left : kBlockRows;
  const PackedWeight& weight = problem.weight;
  const bool is_marlin = weight.format.is_marlin();
  float factors[kBlockRows], bias[kBlockRows] = {};
  for (int row = 0; row < kBlockRows; ++row) {
    const int at = first_row + row;
    factors[row] = is_marlin ? marlin_factor(weight, at) : weight.tables[kFactor * weight.shape.padded_n() + at];
    if (problem.bias && row < rows)
      bias[row] = load_float(kDtype, problem.bias, is_marlin ? marlin_channel_place(at) : at);
  }
  for (int token = 0; token < chunk.count; ++token) {
    float sums[kBlockRows];
    const auto gather = [&](auto row_of) {
      for (int strip = 0; strip < kStrips; ++strip) {
        for (int pair = 0; pair < kWidth; ++pair) {
          sums[row_of(strip * kWidth + pair, 0)] = acc[strip][token][0][pair];
          sums[row_of(strip * kWidth + pair, 1)] = acc[strip][token][1][pair];
        }
      }
    };
    is_marlin ? gather([](int pair, int later) { return marlin_row(pair, later); })
              : gather([](int pair, int odd) { return 2 * pair + odd; });
    const InputFormat& input = problem.weight.format.input;
    if (input.is_rounded() && !input.group_size()) {
      const float scale = problem.x.scales.data[(chunk.first + token) * problem.x.scales.row_stride];
      for (float& sum : sums) sum *= scale;
    }
    for (int row = 0; row < kBlockRows; ++row) sums[row] = sums[row] * factors[row] + bias[row];
    const int64_t at = (chunk.first + token) * problem.y_stride + first_row;
    if (problem.is_fused()) {
      store_fused(problem, chunk.first + token, first_row, rows, sums);
    } else if (problem.y_is_float32) {
      memcpy(static_cast<float*>(problem.y) + at, sums, sizeof(float) * rows);
    } else {
      uint16_t outputs[kBlockRows];
      for (int row = 0; row < kBlockRows; ++row) outputs[row] = encode_half(kDtype, sums[row]);
      memcpy(static_cast<uint16_t*>(problem.y) + at, outputs, 2 * rows);
    }
  }
}

void multiply_block(const GemmProblem& problem, const TokenChunk& chunk, int row_block) {
  const Format& format = problem.weight.format;
  auto decode = decode_packed;
  if (format.is_marlin() && format.bits == 4)
    decode = format.is_float() ? decode_marlin<4, true> : decode_marlin<4, false>;
  if (format.is_marlin() && format.bits == 8)
    decode = format.is_float() ? decode_marlin<8, true> : decode_marlin<8, false>;

  BlockAccumulator acc;
  for (auto& strip : acc) memset(strip, 0, chunk.count * sizeof(Strip));
  for (int k_block = 0; k_block < problem.weight.shape.k_blocks; ++k_block) {
    const float* x = chunk.x + int64_t{k_block} * chunk.count * kBlockK;
    for (int strip = 0; strip < kStrips; ++strip) {
      Strip panel[kBlockK];
      decode(problem.weight, row_block, k_block, strip * kWidth, panel);
      for (int token = 0; token < chunk.count; token += kTileTokens) {
        with_constant<kTileTokens>(
            chunk.count - token < kTileTokens ? chunk.count - token : kTileTokens, [&](auto tokens) {
              multiply_tile<decltype(tokens)::value>(panel, x + token * kBlockK, acc[strip] + token);
            });
      }
    }
  }
  const auto write =
      format.dtype == FloatType::kFloat16 ? write_outputs<FloatType::kFloat16> : write_outputs<FloatType::kBfloat16>;
  write(problem, chunk, row_block * kBlockRows, acc);
}

// Scales of groups are applied here. A scale of the whole token waits for its sums, which are then often exact.
void widen_codes(const GemmProblem& problem, const TokenChunk& chunk, int token) {
  const PackedWeight& weight = problem.weight;
  const InputFormat& input = weight.format.input;
  const InputScales& scales = problem.x.scales;
  const int64_t row = chunk.first + token;
  const uint8_t* source = static_cast<const uint8_t*>(problem.x.data) + row * problem.x.stride;
  const Minifloat minifloat = input.type == InputType::kE4m3 ? Minifloat{4, 3} : Minifloat{5, 2};
  const float zero = input.zero_point ? *problem.x.zero_point : 0;
  for (int first = 0; first < weight.shape.padded_k(); first += kWidth) {
    Words codes{}, present = ~Words{};
    if (weight.order || first + kWidth > weight.shape.k) {
      for (int at = 0; at < kWidth; ++at) {
        const int column = weight.order ? weight.order[first + at] : first + at;
        column >= 0 && column < weight.shape.k ? codes[at] = source[column] : present[at] = 0;
      }
    } else {
      codes = __builtin_convertvector(load<Bytes>(source + first), Words);
    }
    Floats values = input.is_fp8() ? minifloat.decode<Floats>(codes) : to_floats(codes ^ 0x80) - (128 + zero);
    if (input.group_size() && first < weight.shape.k) {
      values *= scales.data[row * scales.row_stride + first / input.group_size() * scales.group_stride];
    }
    const Words bits = bit_cast<Words>(values) & present;
    memcpy(chunk.x + (int64_t{first / kBlockK} * chunk.count + token) * kBlockK + first % kBlockK, &bits, sizeof(bits));
  }
}

void widen_token(const GemmProblem& problem, const TokenChunk& chunk, int token) {
  const PackedWeight& weight = problem.weight;
  if (weight.format.input.is_quantized()) return widen_codes(problem, chunk, token);
  const uint16_t* source = static_cast<const uint16_t*>(problem.x.data) + (chunk.first + token) * problem.x.stride;
  for (int k_block = 0; k_block < weight.shape.k_blocks; ++k_block) {
    const uint16_t* halves = source + k_block * kBlockK;
    uint16_t gathered[kBlockK];
    if (weight.order || (k_block + 1) * kBlockK > weight.shape.k) {
      for (int at = 0; at < kBlockK; ++at) {
        const int place = k_block * kBlockK + at;
        const int column = weight.order && place < weight.order_length() ? weight.order[place] : place;
        gathered[at] = column >= 0 && column < weight.shape.k ? source[column] : 0;
      }
      halves = gathered;
    }
    float* x = chunk.x + (int64_t{k_block} * chunk.count + token) * kBlockK;
    for (int at = 0; at < kBlockK; at += kWidth) {
      const Floats values =
          decode_half<Floats>(weight.format.dtype, __builtin_convertvector(load<Shorts>(halves + at), Words));
      memcpy(x + at, &values, sizeof(values));
    }
  }
}

}  // namespace

const CpuKernel HUMMING_CPU_KERNEL{widen_token, multiply_block};

}  // namespace humming
