// Threads copying a tile's activations into shared memory. A producer warp has few issue slots and no one to hide its
// latencies, so these classes do a tile's address arithmetic once, and leave two or three instructions to each copy.
//
// Piece i of a line lands at i ^ (token % 8), as wgmma and a conflict-free ldmatrix want it. Lines past the last token
// keep what they held: their sums are not stored.
#pragma once

#include "common/ptx.cuh"
#include "gemm/instances.h"
#include "gemm/params.h"

namespace humming {

struct Share {
  int thread, threads;
};

// Where kLines lines for each token lie in a stage.
struct LinePitch {
  int token, line;
};

// A thread's piece of every token's lines.
template <int kLines>
class PieceCopier {
 protected:
  HUMMING_DEVICE PieceCopier(const GemmParams& p, Share share, LinePitch pitch)
      : p_(p), pitch_(pitch), token_(share.thread / 8), pass_(share.threads / 8), offset_(share.thread % 8 * 16) {}

  HUMMING_DEVICE uint32_t place(uint32_t stage) const {
    return stage + token_ * pitch_.token + (offset_ ^ token_ % 8 * 16);
  }

  HUMMING_DEVICE void copy_token(uint32_t to, const char* from, int at, bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      ptx::copy_16_bytes(to + i * pitch_.line, from + i * kLineBytes, at + offset_ + i * kLineBytes >= p_.x_bytes,
                         wanted);
    }
  }

  const GemmParams& p_;
  const LinePitch pitch_;
  const int token_, pass_, offset_;
};

// For a dense tile. Threads are a multiple of 64.
template <int kLines>
class StridedCopier : PieceCopier<kLines> {
 public:
  template <class Tiles>
  HUMMING_DEVICE StridedCopier(const GemmParams& p, const Tiles& tiles, Share share, LinePitch pitch)
      : PieceCopier<kLines>(p, share, pitch),
        first_(p.x + int64_t{tiles.first_token() + this->token_} * p.x_stride + this->offset_),
        tokens_(tiles.tokens() - this->token_) {}

  // From byte `at` of the rows on.
  HUMMING_DEVICE void copy(uint32_t stage, int at) const {
    const char* from = first_ + at;
    uint32_t to = this->place(stage);
#pragma unroll 1
    for (int left = tokens_; left > 0; left -= this->pass_) {
      this->copy_token(to, from, at);
      from += int64_t{this->pass_} * this->p_.x_stride, to += this->pass_ * this->pitch_.token;
    }
  }

 private:
  const char* const first_;
  const int tokens_;
};

// The same for an expert's tokens, whose rows may lie anywhere. The tile's last token stands in for those after it.
template <int kLines, int kTokens>
class GatherCopier : PieceCopier<kLines> {
 public:
  template <class Tiles>
  HUMMING_DEVICE GatherCopier(const GemmParams& p, const Tiles& tiles, Share share, LinePitch pitch)
      : PieceCopier<kLines>(p, share, pitch), tokens_(tiles.tokens() - this->token_) {
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      rows_[i] = max(tiles.input_row(min(this->token_ + i * this->pass_, tiles.tokens() - 1)), 0);
    }
  }

  // With kWhole, 64 threads copy all kTokens, and need no conditions.
  template <bool kWhole = false>
  HUMMING_DEVICE void copy(uint32_t stage, int at) const {
    const char* from = this->p_.x + (at + this->offset_);
    // `at` is far below 2^30. A stride that seems to vary keeps each address to one instruction and no lasting
    // register.
    const uint32_t stride = this->p_.x_stride + (uint32_t(at) >> 30), to = this->place(stage);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      const bool wanted = kWhole || i * this->pass_ < tokens_;
      this->copy_token(to + i * this->pass_ * this->pitch_.token, ptx::row_address(from, rows_[i], stride), at, wanted);
    }
  }

 private:
  const int tokens_;
  int rows_[kTokens / 8];
};

// Copies the activations' group scales, as [step][group][kTokens] floats, with at least kThreads.
template <int kTokens, int kThreads>
class ScaleCopier {
 public:
  template <class Tiles>
  HUMMING_DEVICE ScaleCopier(const GemmParams& p, const Tiles& tiles, Share share) : p_(p), share_(share) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int token = share.thread + i * share.threads;
      const int row = token < tiles.tokens() ? tiles.scale_row(token) : -1;
      offsets_[i] = row < 0 ? kNone : row * p.x_scale_stride;
    }
  }

  HUMMING_DEVICE void copy(uint32_t stage, int step, int steps) const {
    uint32_t to = stage + share_.thread * sizeof(float);
#pragma unroll 1
    for (int group = step * p_.x_groups; group < (step + steps) * p_.x_groups; ++group, to += kTokens * sizeof(float)) {
      const float* from = p_.x_scales.data + min(group, p_.x_last_group) * p_.x_scales.group_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        ptx::copy_4_bytes(to + i * share_.threads * sizeof(float), reinterpret_cast<const char*>(from) + offsets_[i],
                          offsets_[i] != kNone);
      }
    }
  }

 private:
  static constexpr int kCount = ceil_div(kTokens, kThreads);
  static constexpr uint32_t kNone = ~0u;

  const GemmParams& p_;
  const Share share_;
  uint32_t offsets_[kCount];  // in bytes
};

}  // namespace humming
