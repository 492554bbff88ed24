// The packed layout, shared by all kernels and the CPU. It is never stored, so it is free to change.
//
// `weight` is int32 [row blocks][k-blocks][packed tile words]. A packed tile holds all that 64 rows x 128 columns need:
//
//   | codes: 4 tiles of 16 rows | group scales, if any | zero points, if any |
//
// A tile is the A operand of eight m16n8k16 MMAs. Lane 4g + t owns the row pair (2g, 2g + 1), which stand in the
// MMA's rows g and g + 8, and of every 8 columns the two at 2t. Its 64 codes fill 2 * bits words.
// Under 8-bit activations a tile is the A operand of four m16n8k32 MMAs, and the lane owns the four at 4t of every 16.
//
// `weight_scale` is int32 [kRowTables * padded rows + order], the row tables and then any column order.
#pragma once

#include "quant/format.h"

namespace humming {

constexpr int kBlockRows = 64;  // rows of a packed tile
constexpr int kMmaRows = 16;    // rows of an MMA
constexpr int kBlockK = 128;    // columns of a packed tile
constexpr int kHalfK = 64;      // columns of the `bits` words that a lane expands at once
constexpr int kRowPairs = kBlockRows / 2;

// The row tables, fp32 each. A row's group scales are stored relative to its base, the power of two that puts the
// largest in [1, 2). Without group scales the base is the row's own scale. Kernels read only the factor.
// Under an activation zero point they also read the sum of the row's weights. Under FP8 activations, which have no zero
// point, that table holds the magnitude of the row's largest group scale, for fast accumulation.
enum RowTable { kFactor /* base * second scale */, kBase, kSecond, kWeightSum, kRowTables, kLargestScale = kWeightSum };

// ---- Codes ----------------------------------------------------------------------------------------------------

// Codes are decoded from fields of 1, 2, 4 or 8 bits. Half a k-block of one lane is that many expanded words.
HUMMING_HOST_DEVICE constexpr int field_bits(int bits) { return bits <= 2 ? bits : bits <= 4 ? 4 : 8; }

struct FieldPlace {
  int word, shift;
};

// Where a lane keeps row `odd` of its pair at columns 8 * i + 2t (i from 0 to 7). The next column is 16 bits
// higher, so one mask gives one MMA register. Fields under a byte leave the high nibbles to the odd row.
HUMMING_HOST_DEVICE constexpr FieldPlace field_place(int field, int i, int odd) {
  if (field == 8) return {i, 8 * odd};
  const int per_nibble = 4 / field, at = i % (2 * per_nibble);
  return {i / (2 * per_nibble), at / per_nibble * 8 + 4 * odd + at % per_nibble * field};
}

// The same under 8-bit activations, at columns 16 * i + 4t (i from 0 to 3). Each next column is 8 bits higher.
HUMMING_HOST_DEVICE constexpr FieldPlace a8_field_place(int field, int i, int odd) {
  if (field == 8) return {2 * i + odd, 0};
  const int per_nibble = 4 / field;
  return {i / per_nibble, 4 * odd + i % per_nibble * field};
}

// Both of those by column of the half k-block: the lane t that holds it, and where.
struct CodePlace {
  int t, word, shift;
};

HUMMING_HOST_DEVICE constexpr CodePlace code_place(bool bytes, int field, int column, int odd) {
  const FieldPlace first = bytes ? a8_field_place(field, column / 16, odd) : field_place(field, column / 8, odd);
  return {column / (bytes ? 4 : 2) % 4, first.word, first.shift + (bytes ? column % 4 * 8 : column % 2 * 16)};
}

// The column of a row's code `index` (0 to 15) in lane t. Each four lie in the same 16 columns.
HUMMING_HOST_DEVICE constexpr int lane_column(bool bytes, int t, int index) {
  return bytes ? index / 4 * 16 + 4 * t + index % 4 : index / 2 * 8 + 2 * t + index % 2;
}

// How codes are spelled in a stored word. Specialized formats of 4 or 8 bits have codings that save instructions.
enum class Coding : uint8_t {
  kHalves,       // as they are, by field_place
  kE2m1ForFp16,  // the same fields, scattered as scatter_of says
  kE2m1ForBf16,
  kBytes,        // as they are, by a8_field_place, like all that follow
  kSigned,       // two's complement
  kSmallFloats,  // 2 * magnitude + 1 if negative, where a negative number's magnitude is stored less one
  kFolded,       // e2m1 signs stay; the even row's magnitudes move to nibbles 0 to 3, the odd row's to 4 to 7
};

HUMMING_HOST_DEVICE constexpr bool has_codings(bool bytes, int bits) { return bits == 4 || (bytes && bits == 8); }

template <class Word>
HUMMING_HOST_DEVICE constexpr Word swap_bits(Word word, uint32_t mask, int distance) {
  const Word difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

HUMMING_HOST_DEVICE constexpr int mantissa_bits(FloatType dtype) { return dtype == FloatType::kFloat16 ? 10 : 7; }

template <class Word>
HUMMING_HOST_DEVICE constexpr Word rotate_left(Word word, int distance) {
  return word << (distance & 31) | word >> (-distance & 31);
}

// A 16-bit float reads an e2m1 code whose sign is on top, and whose other three bits end at the mantissa's first. Such
// codes are stored so that a rotation and a mask put them there. Four do not fit 16 bits that way, so some are in two
// parts: the bits under `mask` come by one rotation to the left, and the rest by another.
struct Scatter {
  int rotation, rest_rotation;
  uint32_t mask = ~0u;
};

HUMMING_HOST_DEVICE constexpr Scatter scatter_of(FloatType dtype, int nibble) {
  constexpr Scatter kForFp16[] = {{0}, {3}, {1, 6, 0x80008000}, {2, 9, 0x80008000}};
  constexpr Scatter kForBf16[] = {{0}, {-4}, {6}, {2, -6, 0x80c080c0}};
  return dtype == FloatType::kFloat16 ? kForFp16[nibble] : kForBf16[nibble];
}

HUMMING_HOST_DEVICE constexpr uint32_t e2m1_mask(FloatType dtype) {
  return 0x80008000 | 0x70007 << (mantissa_bits(dtype) - 1);
}

// The two codes whose plain place is `nibble` (0 to 3) of each half, as 16-bit floats.
template <class Word>
HUMMING_HOST_DEVICE constexpr Word place_e2m1(FloatType dtype, Word stored, int nibble) {
  const Scatter scatter = scatter_of(dtype, nibble);
  return (rotate_left(stored, scatter.rotation) & (e2m1_mask(dtype) & scatter.mask)) |
         (rotate_left(stored, scatter.rest_rotation) & (e2m1_mask(dtype) & ~scatter.mask));
}

template <class Word>
HUMMING_HOST_DEVICE constexpr Word scatter_e2m1(FloatType dtype, Word plain) {
  Word stored{};
  HUMMING_UNROLL
  for (int nibble = 0; nibble < 4; ++nibble) {
    const Scatter scatter = scatter_of(dtype, nibble);
    const Word codes = plain >> 4 * nibble & 0xf000f;
    const Word placed = (codes << 12 | codes << (mantissa_bits(dtype) - 1)) & e2m1_mask(dtype);
    stored |= rotate_left(placed & scatter.mask, -scatter.rotation) |
              rotate_left(placed & ~scatter.mask, -scatter.rest_rotation);
  }
  return stored;
}

template <class Word>
HUMMING_HOST_DEVICE constexpr Word gather_e2m1(FloatType dtype, Word stored) {
  Word plain{};
  HUMMING_UNROLL
  for (int nibble = 0; nibble < 4; ++nibble) {
    const Word placed = place_e2m1(dtype, stored, nibble);
    plain |= ((placed >> 12 | placed >> (mantissa_bits(dtype) - 1)) & 0xf000f) << 4 * nibble;
  }
  return plain;
}

// From a word of plain codes to the stored word, and back. Word may be a vector.
template <class Word>
HUMMING_HOST_DEVICE constexpr Word encode_word(Coding coding, int bits, Word word) {
  if (coding == Coding::kE2m1ForFp16) return scatter_e2m1(FloatType::kFloat16, word);
  if (coding == Coding::kE2m1ForBf16) return scatter_e2m1(FloatType::kBfloat16, word);
  if (coding == Coding::kSigned) return word ^ (bits == 8 ? 0x80808080 : 0x88888888);
  if (coding == Coding::kFolded) return swap_bits(swap_bits(word, 0x00700070, 4), 0x00007700, 8);
  const Word negative = ~word >> 3 & 0x11111111;
  return coding == Coding::kSmallFloats ? ((word ^ negative * 7) & 0x77777777) << 1 | negative : word;
}

template <class Word>
HUMMING_HOST_DEVICE constexpr Word decode_word(Coding coding, int bits, Word word) {
  if (coding == Coding::kE2m1ForFp16) return gather_e2m1(FloatType::kFloat16, word);
  if (coding == Coding::kE2m1ForBf16) return gather_e2m1(FloatType::kBfloat16, word);
  if (coding == Coding::kSigned) return encode_word(coding, bits, word);
  if (coding == Coding::kFolded) return swap_bits(swap_bits(word, 0x00007700, 8), 0x00700070, 4);
  return coding == Coding::kSmallFloats ? (word >> 1 & 0x77777777) ^ (word & 0x11111111) * 15 ^ 0x88888888 : word;
}

// At 3, 5, 6 and 7 bits only the first `bits` expanded words are stored. The spare top bits of their fields, read
// word after word, spell out the others. Calls visit(expanded word, stored word, shift, mask) for each run of
// bits: expanded & mask is (stored >> shift) & mask.
template <int kBits, class Visit>
HUMMING_HOST_DEVICE constexpr void for_each_spare_run(Visit visit) {
  constexpr int kField = field_bits(kBits), kSpare = kField - kBits;
  constexpr uint32_t kEveryField = 0xffffffffu / ((1u << kField) - 1);
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int at = 0; at < kBits * kSpare; ++at) {
    const int to = at % kBits, from = at % (kSpare ? kSpare : 1);
    if (to != 0 && from != 0) continue;
    const int length = kBits - to < kSpare - from ? kBits - to : kSpare - from;
    visit(kBits + at / kBits, at / (kSpare ? kSpare : 1), kBits + from - to,
          (((1u << length) - 1) << to) * kEveryField);
  }
}

// Fills words[kBits..] from the stored words[..kBits]. Spare bits of the results are unspecified. Word may be a vector.
template <int kBits, class Word>
HUMMING_HOST_DEVICE constexpr void expand_words(Word (&words)[field_bits(kBits)]) {
  for_each_spare_run<kBits>([&](int expanded, int stored, int shift, uint32_t mask) {
    const Word moved = words[stored] >> shift;
    words[expanded] = mask & 1 ? moved : (words[expanded] & ~mask) | (moved & mask);
  });
}

// The inverse, for fields whose spare bits are zero: folds words[kBits..] into words[..kBits].
template <int kBits, class Word>
HUMMING_HOST_DEVICE constexpr void fold_words(Word (&words)[field_bits(kBits)]) {
  for_each_spare_run<kBits>(
      [&](int expanded, int stored, int shift, uint32_t mask) { words[stored] |= (words[expanded] & mask) << shift; });
}

// The index in a packed tile of a lane's stored word (half * bits + 0, 1, ...). Lanes lie side by side in vectors of
// 16 bytes, and a last one of 8 for odd widths, so that a warp's loads never conflict.
//
// Whole bytes lie as [tile][even or odd rows][16 columns] matrices of 8 rows instead, which ldmatrix and wgmma can
// read.
HUMMING_HOST_DEVICE constexpr int code_word_index(bool bytes, int bits, int tile, int lane, int word) {
  if (bytes && bits == 8) return tile * 512 + word % 2 * 256 + word / 2 * 32 + lane;
  const int vector_words = word < bits / 2 * 4 ? 4 : 2;
  return tile * 64 * bits + word / 4 * 128 + lane * vector_words + word % 4;
}

// ---- Scales and zero points -----------------------------------------------------------------------------------

HUMMING_HOST_DEVICE constexpr int exponent_bias(FloatType dtype) { return dtype == FloatType::kFloat16 ? 15 : 127; }

// A group's stored scale is scale / base * 2^scale_exponent in the 16-bit type. Kernels read codes as tiny floats,
// so this is as high as it can be while every decoded weight stays finite.
HUMMING_HOST_DEVICE constexpr int scale_exponent(const Format& format) {
  const int bias = exponent_bias(format.dtype);
  if (format.zero_point == ZeroPoint::kFloat && format.dtype == FloatType::kFloat16) return 7;
  const int room = format.is_float() ? 14 + bias - (1 << format.exponent_bits) : bias;
  return room < bias ? room : bias;
}

// NVFP4 and MXFP4 keep one byte per scale: 8 bits cut out of the positive 16-bit scale, which is (byte << shift) +
// offset, or zero for byte 0. A negative scale is stored as its magnitude, with the signs of its codes flipped.
struct ByteScale {
  int shift;
  uint32_t offset;
};

HUMMING_HOST_DEVICE constexpr ByteScale byte_scale(FloatType dtype, FloatType scale_type) {
  return dtype == FloatType::kBfloat16 && scale_type == FloatType::kE4m3 ? ByteScale{4, 0x7000} : ByteScale{7, 0};
}

// Under 8-bit activations group scales multiply fp32 accumulators, so they are stored exactly, in this type, and the
// base is 1.
HUMMING_HOST_DEVICE constexpr FloatType exact_scale_type(FloatType scale_type) {
  return scale_type <= FloatType::kFloat32 ? scale_type : FloatType::kBfloat16;
}

// A folded scale is one byte, log2(scale / base) modulo 256. Unless its group is all zeros that is 0 to kFoldRange, the
// room that e4m3's normal numbers leave around e2m1's.
constexpr int kFoldRange = 11;

struct TileLayout {
  int bits;
  int group;        // columns per stored scale: 16, 32, 64 or 128. Other group sizes repeat their scales.
  int scale_bytes;  // 0 (the row factor has it all), 1, 2 or 4
  int zero_bytes;   // 0, 1 (an integer) or 2 (a float of the 16-bit type)
  Coding coding;

  HUMMING_HOST_DEVICE constexpr int groups() const { return kBlockK / group; }
  HUMMING_HOST_DEVICE constexpr int scales_at() const { return kBlockRows * kBlockK / 8 * bits; }
  HUMMING_HOST_DEVICE constexpr int zeros_at() const { return scales_at() + groups() * kBlockRows * scale_bytes; }
  HUMMING_HOST_DEVICE constexpr int bytes() const { return zeros_at() + groups() * kBlockRows * zero_bytes; }

  // Byte offsets in the packed tile. Tables are [group][row], but one-byte scales are [pair][group][odd]: one load a
  // k-block.
  HUMMING_HOST_DEVICE constexpr int scale_at(int row, int group_index) const {
    if (scale_bytes == 1) return scales_at() + (row / 2 * groups() + group_index) * 2 + row % 2;
    return scales_at() + (group_index * kBlockRows + row) * scale_bytes;
  }
  HUMMING_HOST_DEVICE constexpr int zero_at(int row, int group_index) const {
    return zeros_at() + (group_index * kBlockRows + row) * zero_bytes;
  }
};

// Under 8-bit activations: the columns that tensor cores can add up before a scale of either operand changes.
HUMMING_HOST_DEVICE constexpr int promotion_interval(const Format& format) {
  const int size = (format.folded ? 0 : format.group_size) | format.input.group_size() | kBlockK;
  return size & -size;
}

HUMMING_HOST_DEVICE constexpr bool is_nvfp4_or_mxfp4(const Format& format) {
  return format.bits == 4 && format.exponent_bits == 2 &&
         ((format.scale_type == FloatType::kE4m3 && format.group_size == 16) ||
          (format.scale_type == FloatType::kE8m0 && format.group_size == 32));
}

HUMMING_HOST_DEVICE constexpr Coding coding_of(const Format& format) {
  if (!format.input.is_quantized()) {
    if (!is_nvfp4_or_mxfp4(format)) return Coding::kHalves;
    return format.dtype == FloatType::kFloat16 ? Coding::kE2m1ForFp16 : Coding::kE2m1ForBf16;
  }
  if (format.folded) return Coding::kFolded;
  if (format.is_float() || format.zero_point != ZeroPoint::kNone || promotion_interval(format) < kBlockK)
    return Coding::kBytes;
  if (format.input.type == InputType::kE4m3 && format.bits == 4) return Coding::kSmallFloats;
  const bool ungrouped = format.group_size == 0 && format.input.group_size() == 0;
  const bool is_signed = format.input.type == InputType::kInt8 && (format.bits == 4 || (format.bits == 8 && ungrouped));
  return is_signed ? Coding::kSigned : Coding::kBytes;
}

HUMMING_HOST_DEVICE constexpr TileLayout tile_layout(const Format& format) {
  const int size = format.group_size | kBlockK;
  int scale_bytes = is_nvfp4_or_mxfp4(format) ? 1 : 2;
  if (format.input.is_quantized()) scale_bytes = format.folded ? 1 : format.scale_type == FloatType::kFloat32 ? 4 : 2;
  return {format.bits, size & -size, format.group_size ? scale_bytes : 0, int(format.zero_point), coding_of(format)};
}

// ---- A whole weight -------------------------------------------------------------------------------------------

// Padding holds the plain code 0, scale 0 and row factor 0, and meets activations of zero.
struct PackedShape {
  int n, k;
  int k_blocks;  // ceil(k / 128), or as many as the column order fills

  HUMMING_HOST_DEVICE constexpr int row_blocks() const { return ceil_div(n, kBlockRows); }
  HUMMING_HOST_DEVICE constexpr int padded_n() const { return row_blocks() * kBlockRows; }
  HUMMING_HOST_DEVICE constexpr int padded_k() const { return k_blocks * kBlockK; }
};

// What a weight in Marlin's layout (marlin.h) has beside its codes. Its n and k are multiples of 64. The format's
// group_size is 0 for one group and for uneven ones; otherwise it divides k, and is 32, 64, 128 or NVFP4's 16.
struct MarlinTensors {
  const void *scales, *zeros;  // `groups` lines each, 16-byte aligned. Zeros are null if the format has none.
  int groups;
  const void* global_scale;    // one value under NVFP4, else null
  FloatType global_type;       // float32, or the format's dtype
  const int32_t* group_index;  // [k] for uneven groups, 16-byte aligned. A group that does not exist has the scale NaN.
};

struct PackedWeight {
  Format format;
  PackedShape shape;
  const uint32_t* tiles;  // or Marlin's codes; 16-byte aligned
  const float* tables;    // [kRowTables][padded_n], 16-byte aligned; null in Marlin's layout
  const int32_t* order;   // if reordered, else null. An entry outside [0, k) is padding.
  MarlinTensors marlin;

  HUMMING_HOST_DEVICE constexpr int order_length() const { return format.is_marlin() ? shape.k : shape.padded_k(); }
};

}  // namespace humming
