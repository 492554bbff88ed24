// The GEMV kernel's activations. Each warp loads those of its own k-blocks, and turns them into digits.
#pragma once

#include "common/mma.cuh"
#include "gemm/params.h"
#include "quant/digits.cuh"
#include "quant/vector.cuh"

namespace humming {

// Lane 8j + 2t + e takes the two adjacent columns that meet bytes e and e + 2 of lane t's register j in `Codes`, from
// both halves of a k-block. Its digits are then one row of a transposed B operand. Every SM reads the same lines of L2
// at the same time, so it matters that a warp asks for each line only once.
template <FloatType kType, class Codes>
class GemvActivations {
 public:
  HUMMING_DEVICE GemvActivations(const GemmParams& p, int row, uint32_t digits)
      : x_(p.x),
        data_(p.x.data + int64_t{row} * p.x.stride),
        warps_(p.tile.consumer_warps),
        row_(digits + sizeof(uint4) * ptx::lane_index()) {}

  // Issues the loads of a k-block, which is then the next one. The warp's other k-blocks follow it.
  HUMMING_DEVICE void start_at(int k_block) {
    const int lane = ptx::opaque(ptx::lane_index());
    at_ = 2 * (k_block * kBlockK + Codes::first_column(lane / 8, lane / 2 % 4) + lane % 2 * Codes::kSecondColumn);
    squares_ = 0;
    load_next();
  }

  // Writes the next k-block's digits to shared memory, and returns their unit. The norm's factor is left to the
  // epilogue.
  HUMMING_DEVICE float advance() {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = widen(kType, next_[i / 2] >> i % 2 * 16);
    if (x_.norm.weight) {
      squares_ = add_squares(values, squares_);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] *= widen(kType, norm_weights_[i / 2] >> i % 2 * 16);
    }
    load_next();
    const Digits digits = to_digits(values);
    __syncwarp();
    ptx::store_shared(row_, digits.words);
    __syncwarp();
    return digits.unit;
  }

  HUMMING_DEVICE void load_digits(uint32_t (&b)[4]) const {
    ptx::ldmatrix_transposed(b, row_);
#pragma unroll
    for (uint32_t& word : b) word = ptx::permute(word, 0, 0x3120);
  }

  // The value that meets a byte of this lane's register j, if the k-block is irregular.
  HUMMING_DEVICE float irregular_value(int half, int j, int byte) const {
    const int lane = ptx::lane_index(), writer = 8 * j + lane % 4 * 2 + byte % 2;
    return __uint_as_float(shared_word(row_ + 16 * (writer - lane) + 4 * (2 * half + byte / 2)));
  }

  // Of this lane's values since the start, if there is a norm.
  HUMMING_DEVICE float squares() const { return squares_; }

 private:
  // Rows are a whole number of halves.
  HUMMING_DEVICE void load_next() {
    const auto load = [&](const void* row, uint32_t (&to)[2]) {
      const auto from = reinterpret_cast<const uint32_t*>(static_cast<const char*>(row) + at_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        to[half] = int(at_) + half * 2 * kHalfK < x_.row_bytes ? __ldcg(from + half * kHalfK / 2) : 0;
      }
    };
    load(data_, next_);
    if (x_.norm.weight) load(x_.norm.weight, norm_weights_);
    at_ += 2 * kBlockK * warps_;
  }

  const ActivationParams& x_;
  const char* const data_;
  const int warps_;
  const uint32_t row_;
  uint32_t at_;  // in bytes
  uint32_t next_[2], norm_weights_[2] = {};
  float squares_;
};

}  // namespace humming
