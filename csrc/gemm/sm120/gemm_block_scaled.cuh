// The mma.sync kernel with SM120's block-scaled MMA, which applies the group scales of both operands itself.
// These traits give that kernel another copier of the activations' scales, and another product of one k-block.
#pragma once

#include "gemm/sm75/gemm_mma.cuh"

namespace humming {

// Copies the activations' scales as [token][kWords] words. MXFP8's are floats, as for the other kernels. FP4's are
// bytes, and follow the codes in each token's row.
template <class Tile, int kWords, bool kBytes>
class BlockScaleCopier {
 public:
  HUMMING_DEVICE BlockScaleCopier(const ActivationParams& x, const Tile& tile, ThreadGroup group)
      : x_(x), tile_(tile), group_(group) {}

  HUMMING_DEVICE void copy(uint32_t stage, int k_block, int /* k_blocks */) const {
    const uint32_t thread = group_.thread, word = k_block * kWords + thread % kWords;
    const void* from = x_.data + (x_.row_bytes + 4 * word);
    if (!kBytes) from = x_.scales.data + word * x_.scales.group_stride;
#pragma unroll 1
    for (uint32_t at = thread; at < uint32_t(tile_.tokens() * kWords); at += group_.threads) {
      int row = tile_.scale_row(at / kWords);
      if constexpr (kBytes && Tile::kHasRoutes) row = tile_.input_row(at / kWords);
      ptx::cp_async_4(stage + 4 * at, ptx::row_address(from, row, kBytes ? x_.stride : x_.scale_stride), row >= 0);
    }
  }

 private:
  const ActivationParams& x_;
  const Tile& tile_;
  const ThreadGroup group_;
};

// `Base` is the dense or the grouped traits.
template <class Base>
struct BlockScaledTraits : Base {
  using Dequantizer = typename Base::Dequantizer;
  static constexpr int kScaleWords = Base::kScaleWords;
  using ScalesCopier = BlockScaleCopier<typename Base::Scheduler, kScaleWords, Base::kCodec.bits == 4>;

  // One k-block of one warp, for kWidth tokens. Lane 4g + t gives the scales of token g of each 8.
  template <int kWidth, class Accumulator>
  static HUMMING_DEVICE void multiply(Accumulator& acc, const Dequantizer (&dequantizers)[2], uint32_t weights,
                                      uint32_t x, uint32_t x_scales) {
    constexpr Operands kOperands = Dequantizer::kOperands;
    constexpr int kPairWords = 2 * kScaleWords / Dequantizer::kFragments;
    uint32_t words[kWidth / 8][kPairWords];  // the tokens' scales in two fragments
    x_scales += ptx::lane_index() / 4 * 4 * kScaleWords;
#pragma unroll
    for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment) {
      uint32_t a[2][4], a_scales[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) a_scales[i] = dequantizers[i].decode(weights, fragment, a[i]);
#pragma unroll
      for (int token = 0; token < kWidth; token += 16) {
        uint32_t b[4];
        load_b<Base>(b, x, token, fragment);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int first = token + 8 * half;
          uint32_t* pair = words[first / 8];
          if (fragment % 2 == 0) ptx::load_shared<kPairWords>(pair, x_scales + 4 * (first * kScaleWords + fragment));
          const uint32_t b_scales = kOperands == Operands::kMxfp4   ? pair[0] >> 16 * fragment
                                    : kOperands == Operands::kMxfp8 ? pair[fragment % kPairWords] >> 23
                                                                    : pair[fragment % kPairWords];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            ptx::mma_block_scaled<kOperands>(acc[i] + first / 2, a[i], b + 2 * half, a_scales[i], b_scales);
          }
        }
      }
    }
  }
};

}  // namespace humming
