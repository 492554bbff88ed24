// Loads activations and their scales with cp.async. A producer warp has few issue slots and nothing to hide its
// latencies, so these classes do a tile's address arithmetic once, and leave two or three instructions to each copy.
//
// Vector i of a swizzled row lands at i ^ (token % 8), as wgmma and a conflict-free ldmatrix need it. FP4's rows
// have only 64 bytes, and there it lands at i ^ (token % 8 / 2). Rows past the last token keep what they held, because
// their results are not stored.
#pragma once

#include "common/ptx.cuh"
#include "gemm/params.h"

namespace humming {

// The threads that copy together, and this thread's index among them.
struct ThreadGroup {
  int thread, threads;
};

// The distances in a stage from one token to the next, and from one of a token's swizzled rows to the next.
struct StagePitch {
  int token, swizzle;
};

// Copies one 16-byte vector of each of a token's kSwizzles swizzled rows.
template <int kSwizzles, int kRowBytes>
class VectorCopier {
 protected:
  static constexpr int kVectors = kRowBytes / 16;

  HUMMING_DEVICE VectorCopier(const ActivationParams& x, ThreadGroup group, StagePitch pitch)
      : x_(x),
        pitch_(pitch),
        token_(group.thread / kVectors),
        pass_(group.threads / kVectors),
        offset_(group.thread % kVectors * 16) {}

  HUMMING_DEVICE uint32_t place(uint32_t stage) const {
    return stage + token_ * pitch_.token + (offset_ ^ token_ % 8 / (8 / kVectors) * 16);
  }

  HUMMING_DEVICE void copy_token(uint32_t to, const char* from, int at, bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < kSwizzles; ++i) {
      const bool past_end = at + offset_ + i * kSwizzleBytes >= x_.row_bytes;
      ptx::cp_async_16(to + i * pitch_.swizzle, from + i * kSwizzleBytes, past_end, wanted);
    }
  }

  const ActivationParams& x_;
  const StagePitch pitch_;
  const int token_, pass_, offset_;
};

// Copies the consecutive tokens of a dense tile. The group's threads are a multiple of 64.
template <int kSwizzles, int kRowBytes = kSwizzleBytes>
class StridedCopier : VectorCopier<kSwizzles, kRowBytes> {
 public:
  template <class Tile>
  HUMMING_DEVICE StridedCopier(const ActivationParams& x, const Tile& tile, ThreadGroup group, StagePitch pitch)
      : VectorCopier<kSwizzles, kRowBytes>(x, group, pitch),
        first_(x.data + int64_t{tile.first_token() + this->token_} * x.stride + this->offset_),
        tokens_(tile.tokens() - this->token_) {}

  // Copies from byte `at` of each token on.
  HUMMING_DEVICE void copy(uint32_t stage, int at) const {
    const char* from = first_ + at;
    uint32_t to = this->place(stage);
#pragma unroll 1
    for (int left = tokens_; left > 0; left -= this->pass_) {
      this->copy_token(to, from, at);
      from += int64_t{this->pass_} * this->x_.stride;
      to += this->pass_ * this->pitch_.token;
    }
  }

 private:
  const char* const first_;
  const int tokens_;
};

// Gathers an expert's tokens, which may lie anywhere. The tile's last token stands in for those after it.
template <int kSwizzles, int kTokens, int kRowBytes = kSwizzleBytes>
class GatherCopier : VectorCopier<kSwizzles, kRowBytes> {
 public:
  template <class Tile>
  HUMMING_DEVICE GatherCopier(const ActivationParams& x, const Tile& tile, ThreadGroup group, StagePitch pitch)
      : VectorCopier<kSwizzles, kRowBytes>(x, group, pitch), tokens_(tile.tokens() - this->token_) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      rows_[i] = max(tile.input_row(min(this->token_ + i * this->pass_, tile.tokens() - 1)), 0);
    }
  }

  // With kWhole, 64 threads copy all kTokens, and need no predicates.
  template <bool kWhole = false>
  HUMMING_DEVICE void copy(uint32_t stage, int at) const {
    const char* from = this->x_.data + (at + this->offset_);
    // `at` is far below 2^30. A stride that seems to vary keeps the compiler from holding every address in registers.
    const uint32_t stride = this->x_.stride + (uint32_t(at) >> 30), to = this->place(stage);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const bool wanted = kWhole || i * this->pass_ < tokens_;
      this->copy_token(to + i * this->pass_ * this->pitch_.token, ptx::row_address(from, rows_[i], stride), at, wanted);
    }
  }

 private:
  static constexpr int kPasses = kTokens * kRowBytes / (64 * 16);  // of the fewest threads

  const int tokens_;
  int rows_[kPasses];
};

// Copies the activations' group scales as [k-block][group][kTokens] floats, with at least kThreads threads.
template <int kTokens, int kThreads>
class ScaleCopier {
 public:
  template <class Tile>
  HUMMING_DEVICE ScaleCopier(const ActivationParams& x, const Tile& tile, ThreadGroup group) : x_(x), group_(group) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int token = group.thread + i * group.threads;
      const int row = token < tile.tokens() ? tile.scale_row(token) : -1;
      offsets_[i] = row < 0 ? kNone : row * x.scale_stride;
    }
  }

  HUMMING_DEVICE void copy(uint32_t stage, int k_block, int k_blocks) const {
    uint32_t to = stage + group_.thread * sizeof(float);
#pragma unroll 1
    for (int group = k_block * x_.groups; group < (k_block + k_blocks) * x_.groups; ++group) {
      const float* from = x_.scales.data + min(group, x_.last_group) * x_.scales.group_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        ptx::cp_async_4(to + i * group_.threads * sizeof(float), reinterpret_cast<const char*>(from) + offsets_[i],
                        offsets_[i] != kNone);
      }
      to += kTokens * sizeof(float);
    }
  }

 private:
  static constexpr int kCount = ceil_div(kTokens, kThreads);
  static constexpr uint32_t kNone = ~0u;

  const ActivationParams& x_;
  const ThreadGroup group_;
  uint32_t offsets_[kCount];  // in bytes
};

HUMMING_DEVICE uint32_t stage_address(const PipelineLayout& layout, int stage) {
  return ptx::shared_base() + layout.data_at + stage * layout.stage_bytes;
}

}  // namespace humming
