// Reads integer codes that are packed for 16-bit activations as the unsigned A operands of m16n8k32 MMAs.
//
// An MMA adds up its columns in any order. So the codes stay in the bytes where a mask finds them, and the activations
// are put into the same order.
#pragma once

#include "common/lanes.cuh"
#include "quant/layout.h"

namespace humming {

template <int kBits>
class BareCodes {
 public:
  static constexpr int kField = field_bits(kBits);
  static constexpr int kBytes = kMmaRows * kBlockK / 8 * kBits;  // of an MMA tile
  static constexpr int kOddGain = kField < 8 ? 16 : 1;           // The odd row's codes stay in their high nibbles.

  // A lane has four registers for each row and half of a k-block. Register j of lane t has these columns in its bytes:
  // first_column(j, t), that plus kSecondColumn, and the column after each of the two.
  static constexpr int kSecondColumn = kField == 2 ? 16 : 8;
  static HUMMING_DEVICE int first_column(int j, int t) {
    return (kField == 2 ? j / 2 * 32 + j % 2 * 8 : 16 * j) + 2 * t;
  }

  // load(to, offset) fetches an array of words from that offset in an MMA tile's codes.
  template <class Load>
  HUMMING_DEVICE explicit BareCodes(Load load) {
    load_words<0>(load);
#pragma unroll
    for (auto& half : words_) expand_words<kBits>(half);
  }

  HUMMING_DEVICE uint32_t bytes(int half, int j, int odd) const {
    constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1);
    const auto& words = words_[half];
    if constexpr (kField == 8) {
      const uint32_t fields = ptx::permute(words[2 * j], words[2 * j + 1], odd ? 0x7351 : 0x6240);
      return fields & kMask;
    } else if constexpr (kField == 4) {
      return words[j] & kMask << 4 * odd;
    } else if constexpr (kField == 2) {
      return words[j / 2] >> j % 2 * 2 & kMask << 4 * odd;
    } else {
      const uint32_t word = words[0] >> j % 2 * 2;
      return ptx::permute(word, word >> 1, j < 2 ? 0x6240 : 0x7351) & kMask << 4 * odd;
    }
  }

 private:
  template <int kFirst, class Load>
  HUMMING_DEVICE void load_words(Load load) {
    if constexpr (kFirst < 2 * kBits) {
      constexpr int kCount = 2 * kBits - kFirst < 4 ? 2 : 4;
      uint32_t vector[kCount];
      load(vector, 4 * code_word_index(false, kBits, 0, ptx::lane_index(), kFirst));
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[(kFirst + i) / kBits][(kFirst + i) % kBits] = vector[i];
      load_words<kFirst + kCount>(load);
    }
  }

  uint32_t words_[2][kField];
};

}  // namespace humming
