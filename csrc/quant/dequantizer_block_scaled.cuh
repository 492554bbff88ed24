// The dequantizers for SM120's block-scaled MMA. They give one 16-row tile's codes as they are, and its scales as
// bytes. Both read the packed tiles of the other kernels, so a weight is the same on every GPU.
//
// The MMA takes the scales of its rows g and g + 8 from lanes 4g and 4g + 1. The other two lanes repeat them.
#pragma once

#include <bit>

#include "common/lanes.cuh"
#include "common/mma.cuh"
#include "quant/codec.h"

namespace humming {

template <int kBits>
class BlockScaledDequantizer {
 public:
  using AccumulatorType = float;
  static constexpr bool kExists = true, kIsA8 = true, kPromotes = false, kScalesOperands = false;
  static constexpr int kFragments = kBlockK * kBits / 8 / kFragmentBytes, kCodeBytes = TileLayout{kBits}.scales_at();

  HUMMING_DEVICE BlockScaledDequantizer(const CodecParams&, int mma_tile) : mma_tile_(mma_tile) {}

  // The row of the packed tile whose scales this lane gives.
  HUMMING_DEVICE int scale_row() const {
    return mma_tile_ * kMmaRows + ptx::lane_index() / 4 * 2 + ptx::lane_index() % 2;
  }

 protected:
  const int mma_tile_;
};

class Mxfp8Dequantizer : public BlockScaledDequantizer<8> {
 public:
  static constexpr Operands kOperands = Operands::kMxfp8;
  using BlockScaledDequantizer::BlockScaledDequantizer;

  static HUMMING_DEVICE FloatType dtype(const CodecParams& params) { return params.dtype; }

  // Decodes 32 columns, and returns their scale. It is stored as a bfloat16, whose exponent is its e8m0 byte.
  HUMMING_DEVICE uint32_t decode(uint32_t packed, int fragment, uint32_t (&a)[4]) const {
    const int lane = ptx::lane_index();
    ptx::ldmatrix(a, packed + 4 * code_word_index(true, 8, mma_tile_, lane % 8 * 4, lane / 8) +
                         4 * code_word_index(true, 8, 0, 0, 4 * fragment));
    const uint32_t scale = ptx::load_shared_bytes<2>(packed + TileLayout{8, 32, 2}.scale_at(scale_row(), fragment));
    return scale >> mantissa_bits(FloatType::kBfloat16);
  }
};

// Which bits of a stored word make up the byte with the two codes whose plain place is `nibble` of each half.
struct ByteGather {
  struct Run {
    int byte, distance;  // of the stored word, and to the left
    uint32_t mask;       // in the result
  } runs[8] = {};
  int count = 0;

  HUMMING_HOST_DEVICE constexpr ByteGather(FloatType dtype, int nibble) {
    for (int bit = 0; bit < 8; ++bit) {
      const int from = std::countr_zero(scatter_e2m1(dtype, 1u << (bit / 4 * 16 + 4 * nibble + bit % 4)));
      const Run run{from / 8, bit - from % 8};
      if (count == 0 || runs[count - 1].byte != run.byte || runs[count - 1].distance != run.distance)
        runs[count++] = run;
      runs[count - 1].mask |= 1 << bit;
    }
  }
};

// FP4's packed tiles are those of 16-bit activations: four lanes share each 16 columns, and the bits of their codes are
// scattered. This MMA wants eight adjacent codes of one row in a word. So of each 64 columns, lane 4g + t loads the
// words of all four lanes for the 16 at 16t, gathers their bits, and hands the results on.
template <FloatType kType, CodecKind kKind>
class Fp4Dequantizer : public BlockScaledDequantizer<4> {
 public:
  static constexpr Operands kOperands = kKind == CodecKind::kNvfp4 ? Operands::kNvfp4 : Operands::kMxfp4;
  using BlockScaledDequantizer::BlockScaledDequantizer;

  static HUMMING_DEVICE FloatType dtype(const CodecParams&) { return kType; }

  // Stored scales are relative to their row's base. NVFP4's fit e4m3 only at their own size, so it needs the base of
  // scale_row(). MXFP4's stay relative.
  HUMMING_DEVICE void set_base(float base) { unit_ = Half::round(base * 0x1p-15f, base * 0x1p-15f); }

  // Decodes 64 columns, and returns their scales.
  HUMMING_DEVICE uint32_t decode(uint32_t packed, int fragment, uint32_t (&a)[4]) const {
    uint32_t bytes[4];
    load_bytes(bytes, packed, fragment);
    const uint32_t eights[2][2] = {{gather<0>(bytes), gather<2>(bytes)}, {gather<1>(bytes), gather<3>(bytes)}};
    // The MMA's lane t wants eight t % 2 of lanes t / 2 and 2 + t / 2. Each shuffle brings it one of them.
    const int t = ptx::lane_index() % 4, holder = t / 2 + t % 2 * 2;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t first = __shfl_sync(~0u, t < 2 ? eights[odd][0] : eights[odd][1], holder, 4);
      const uint32_t second = __shfl_sync(~0u, t < 2 ? eights[odd][1] : eights[odd][0], holder ^ 2, 4);
      a[odd] = t % 2 ? second : first;
      a[2 + odd] = t % 2 ? first : second;
    }
    return scales(packed + TileLayout{4, kGroup, 1}.scale_at(scale_row() & ~1, fragment * kHalfK / kGroup));
  }

 private:
  using Half = ptx::Pair<FloatType::kFloat16>;
  static constexpr int kGroup = kKind == CodecKind::kNvfp4 ? 16 : 32;

  // Word i gets byte i of the four lanes' words. To avoid bank conflicts, the rows take those lanes in different
  // orders.
  HUMMING_DEVICE void load_bytes(uint32_t (&bytes)[4], uint32_t packed, int fragment) const {
    const int lane = ptx::lane_index(), source = lane % 8 * 4 + (lane / 8 ^ lane % 8 / 2);
    uint32_t words[4];
    ptx::ldmatrix(words, packed + 4 * code_word_index(false, 4, mma_tile_, source, 4 * fragment));
    const uint32_t in_order = 0x5410 ^ 0x1111 * (lane / 8 % 2 + lane / 16 * 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t low = ptx::permute(words[0], words[1], 0x5140 + 0x2222 * half);
      const uint32_t high = ptx::permute(words[2], words[3], 0x5140 + 0x2222 * half);
      bytes[2 * half] = ptx::permute(low, high, in_order);
      bytes[2 * half + 1] = ptx::permute(low, high, in_order + 0x2222);
    }
  }

  // The eight codes from column 8 * (kNibble / 2) on, in the even or the odd row.
  template <int kNibble>
  static HUMMING_DEVICE uint32_t gather(const uint32_t (&bytes)[4]) {
    constexpr ByteGather kGather(kType, kNibble);
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kGather.count; ++i) {
      const auto [byte, distance, mask] = kGather.runs[i];
      const uint32_t moved = distance < 0 ? bytes[byte] >> -distance : bytes[byte] << distance;
      codes = i == 0 ? moved : ptx::select_bits(0x01010101 * mask, moved, codes);
    }
    return codes;
  }

  // A stored word has two groups' scales, for the even and the odd row in turn. All but MXFP4's in bfloat16 are the
  // bits 7 to 14 of a float16, in which the base is 2^15.
  HUMMING_DEVICE uint32_t scales(uint32_t at) const {
    uint32_t words[kHalfK / kGroup / 2];
    ptx::load_shared<kHalfK / kGroup / 2>(words, at);
    const uint32_t odd = ptx::lane_index() % 2;
    if constexpr (kKind == CodecKind::kNvfp4) {
#pragma unroll
      for (uint32_t& word : words) word = Half::mul(ptx::permute(word, 0, 0x4240 + 0x101 * odd) << 7, unit_);
      return ptx::round_pairs_to_e4m3(words[0], words[1]);
    } else {
      float relative[2];
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const uint32_t byte = ptx::permute(words[0], 0, 0x4440 + 2 * group + odd);
        relative[group] = kType == FloatType::kFloat16 ? __uint_as_float(byte << 20) * 0x1p97f
                                                       : __uint_as_float(byte << 23) * 0x1p-127f;
      }
      return ptx::permute(__float_as_uint(relative[0]) >> 23, __float_as_uint(relative[1]) >> 23, 0x1140);
    }
  }

  uint32_t unit_;  // what 1 in a stored scale stands for, in both halves
};

}  // namespace humming
