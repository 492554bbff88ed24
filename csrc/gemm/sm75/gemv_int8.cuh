// The kernel for one token and integer weights, for Turing and all later GPUs.
//
// At one token the other kernels are bound by dequantization, so this one does none. It multiplies the bare codes by
// int8 digits of the activations (quant/digits.cuh), and applies zero points and scales to the sums.
//
// A CTA owns some MMA tiles of 16 rows and all of K, so CTAs share nothing, and each sees all that an RMS norm needs.
// Its warps take the k-blocks in turn. Each adds to partial sums of its own in shared memory.
//
// An MMA multiplies both halves of a k-block at once, for either the even or the odd rows:
//
//                   B: | digits of half 0 | digits of half 1 |
//   A: codes of half 0 |    lanes t < 2   |      unused      |
//      codes of half 1 |      unused      |   lanes t >= 2   |
//
// Lane 4g + t so gets two digits of rows 2g and 2g + 1. It swaps with its neighbour for all digits of row 2g + t % 2.
#pragma once

#include "common/mma.cuh"
#include "gemm/epilogue/epilogue_gemv.cuh"
#include "gemm/loaders/gemv_activations.cuh"
#include "gemm/loaders/gemv_weights.cuh"
#include "quant/bare_codes.cuh"

namespace humming {

// The token that a CTA works on. A dense product has only one.
struct OnlyToken {
  using Params = GemmParams;

  HUMMING_DEVICE explicit OnlyToken(const GemmParams&) {}
  HUMMING_DEVICE bool exists() const { return true; }
  HUMMING_DEVICE int cta() const { return blockIdx.x; }  // among those of this token
  HUMMING_DEVICE int expert() const { return 0; }
  HUMMING_DEVICE int input_row() const { return 0; }
  HUMMING_DEVICE int output_row() const { return 0; }
  HUMMING_DEVICE float2 weights() const { return {1, 1}; }  // of the product and of the bias
};

template <class Instance, class TokenType>
struct GemvTraits {
  using Token = TokenType;
  static constexpr CodecSpec kCodec = Instance::kConfig.codec;
  static constexpr FloatType kType = Instance::kType;
  // Two CTAs share an SM under PDL, and on Hopper each has a producer warp as well. Before Hopper a CTA is alone.
  static constexpr int kRegisters = ptx::kArch == 90 ? Instance::kConfig.registers : ptx::kArch > 90 ? 64 : 128;
  static constexpr bool kAffine = kCodec.kind == CodecKind::kAffine;
  using Codes = BareCodes<kCodec.bits>;
  using Activations = GemvActivations<kType, Codes>;
  using Pipeline = std::conditional_t<ptx::kArch == 90, GemvTmaPipeline, GemvCopyPipeline<Codes::kBytes>>;
  using Epilogue = GemvEpilogue<kType, Codes::kOddGain>;

  // A missing table is still loaded from, and these put the default in its place.
  static HUMMING_DEVICE float scale(const CodecParams& codec, uint32_t loaded) {
    return ptx::Pair<kType>::widen(ptx::permute(loaded, codec.default_scale, codec.scale_selector));
  }
  static HUMMING_DEVICE uint32_t zero_point(const CodecParams& codec, uint32_t loaded) {
    return kAffine && codec.zero_stride ? loaded : 1 << (kCodec.bits - 1);
  }
  static HUMMING_DEVICE bool has_float_zeros(const CodecParams& codec) {
    return kAffine && codec.zero_stride > kBlockRows;
  }
};

// Two lanes' parts of the sum of one row.
struct RowParts {
  uint32_t own, other;
};

HUMMING_DEVICE RowParts swap_for_row(uint32_t even_row, uint32_t odd_row) {
  const bool odd = ptx::lane_index() % 2;
  return {odd ? odd_row : even_row, __shfl_xor_sync(~0u, odd ? even_row : odd_row, 1)};
}

HUMMING_DEVICE void add_to_sum(uint32_t sum_at, float value, float unit) {
  ptx::store_shared(sum_at, __float_as_uint(fmaf(value, unit, __uint_as_float(shared_word(sum_at)))));
}

// Multiplies one k-block by the tiles of a batch. A *pass* is the MMAs that share an accumulator, since their columns
// share a scale. A half has one pass, or two under groups of 32.
template <class Traits, int kPasses, bool kFloatZeros>
class GemvMainloop {
  using Codes = typename Traits::Codes;
  static constexpr int kSteps = 2 / kPasses;
  static constexpr Operands kOperands = Operands::kUint8ByInt8;

 public:
  HUMMING_DEVICE GemvMainloop(const GemmParams& p, int warp) : codec_(p.weight.codec), codes_at_(warp * Codes::kBytes) {
    const int lane = ptx::opaque(ptx::lane_index()), row = lane / 4 * 2 + lane % 2;
    const int group = lane / 2 % 2 * kHalfK >> codec_.group_shift;
    const auto table_at = [&](const GemvPlane& plane, int row_bytes) {
      return plane.stage_at + warp * plane.warp_bytes + (group * kMmaRows + row) * row_bytes;
    };
    scales_at_ = table_at(p.gemv.planes[1], 2);
    zeros_at_ = table_at(p.gemv.planes[2], kZeroBytes);
  }

  HUMMING_DEVICE void run(typename Traits::Pipeline& pipeline, const uint32_t (&b)[4], float unit, uint32_t sum_at,
                          int tiles) const {
    // A product with ones gives the sums of digits that zero points multiply.
    RowParts digit_sums[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      constexpr uint32_t kEven = 0x01010101, kOdd = kEven * Codes::kOddGain;
      uint32_t acc[4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::mma<kOperands>(acc, {kEven, kOdd, kEven, kOdd}, b + 2 * (pass + step));
      digit_sums[pass] = swap_for_row(acc[0] + 256 * acc[1], acc[2] + 256 * acc[3]);
    }

#pragma unroll 1
    do {
      const uint32_t stage = pipeline.wait();
      float total = -0.f;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass > 0) __syncwarp();  // Otherwise the compiler loads so far ahead that it spills.
        const Codes codes([&](auto& to, int at) { ptx::load_shared<sizeof(to) / 4>(to, stage + codes_at_ + at); });
        // Only float zero points take two passes even over one group.
        const int later_rows = kFloatZeros ? (32 * pass >> codec_.group_shift) * kMmaRows : pass * kMmaRows;
        const uint32_t scale = ptx::load_shared_bytes<2>(stage + scales_at_ + 2 * later_rows);
        const uint32_t zero =
            Traits::kAffine ? ptx::load_shared_bytes<kZeroBytes>(stage + zeros_at_ + kZeroBytes * later_rows) : 0;
        if (pass == kPasses - 1) pipeline.release();

        uint32_t acc[2][4] = {};
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          const int j = 2 * (pass + i / 2), odd = i % 2;
          const uint32_t a[] = {codes.bytes(0, j, odd), codes.bytes(1, j, odd), codes.bytes(0, j + 1, odd),
                                codes.bytes(1, j + 1, odd)};
          ptx::mma<kOperands>(acc[odd], a, b + j);
        }
        const RowParts sums = swap_for_row(own_half(acc[0]), own_half(acc[1]));
        total = fmaf(less_zero_point(sums, digit_sums[pass], zero), Traits::scale(codec_, scale), total);
      }
      add_to_sum(sum_at, total, unit);
      sum_at += kGemvSumBytes;
    } while (--tiles > 0);
  }

 private:
  static constexpr int kZeroBytes = kFloatZeros ? 2 : 1;

  static HUMMING_DEVICE uint32_t own_half(const uint32_t (&acc)[4]) {
    return ptx::lane_index() % 4 < 2 ? acc[0] + 256 * acc[1] : acc[2] + 256 * acc[3];
  }

  // Joins the sums with the lower and the upper two digits.
  static HUMMING_DEVICE float join(uint32_t own, uint32_t other) {
    constexpr float kLow = gemv_lowering(Traits::kType), kHigh = 0x1p16f * kLow;
    const bool odd = ptx::lane_index() % 2;
    return fmaf(int(other), odd ? kLow : kHigh, int(own) * (odd ? kHigh : kLow));
  }

  // The subtraction is exact, so a code that equals its zero point takes nothing from even the largest activation.
  HUMMING_DEVICE float less_zero_point(RowParts sums, RowParts digit_sums, uint32_t loaded) const {
    const auto less = [&](int zero) {
      return join(sums.own - zero * digit_sums.own, sums.other - zero * digit_sums.other);
    };
    if constexpr (!kFloatZeros) return less(Traits::zero_point(codec_, loaded));
    const float zero = ptx::Pair<Traits::kType>::widen(loaded);
    const int whole = __float2int_rn(fminf(fmaxf(zero, 0), (1 << Traits::kCodec.bits) - 1));
    return fmaf(whole - zero, join(digit_sums.own, digit_sums.other), less(whole));
  }

  const CodecParams& codec_;
  const int codes_at_;
  uint32_t scales_at_, zeros_at_;
};

// Calls body(mainloop) with the main loop for the format's groups and zero points.
template <class Traits, class Body>
HUMMING_DEVICE void with_gemv_mainloop(const GemmParams& p, int warp, Body body) {
  constexpr int kMostPasses = Traits::kCodec.group < kHalfK ? 2 : 1;
  if (Traits::has_float_zeros(p.weight.codec)) return body(GemvMainloop<Traits, kMostPasses, true>(p, warp));
  if (kMostPasses > 1 && 1 << p.weight.codec.group_shift < kHalfK) return body(GemvMainloop<Traits, 2, false>(p, warp));
  body(GemvMainloop<Traits, 1, false>(p, warp));
}

// Multiplies an irregular k-block by one MMA tile, and returns the lane's part of the sum of its row.
// That is rare, so this is slow, and fetches the weights for itself.
template <class Traits>
HUMMING_DEVICE float multiply_floats(const WeightParams& weight, const typename Traits::Activations& x, int k_block,
                                     int tile) {
  using Codes = typename Traits::Codes;
  const CodecParams& codec = weight.codec;
  const char* packed = ptx::row_address(weight.tiles, tile / 4 * weight.k_blocks + k_block, codec.tile_bytes);
  const int even_row = tile % 4 * kMmaRows + ptx::opaque(ptx::lane_index()) / 4 * 2;
  float sums[2] = {};
#pragma unroll 1
  for (int i = 0; i < 16; ++i) {
    const int half = i / 8, j = i / 2 % 4, odd = i % 2, row = even_row + odd;
    uint32_t bytes;
    with_index<16>(i, [&](auto index) {
      const Codes codes([&](auto& to, int at) {
        const auto from = reinterpret_cast<const uint32_t*>(packed + tile % 4 * Codes::kBytes + at);
#pragma unroll
        for (uint32_t word = 0; word < sizeof(to) / 4; ++word) to[word] = from[word];
      });
      bytes = codes.bytes(index.value / 8, index.value / 2 % 4, index.value % 2);
    });
    const int group = (half * kHalfK + Codes::first_column(j, 0)) >> codec.group_shift;
    const auto of_row = [&](const char* table) { return reinterpret_cast<const uint16_t*>(table)[row]; };
    const char* zeros = packed + codec.zeros_at + group * codec.zero_stride;
    const float zero = Traits::has_float_zeros(codec) ? widen(Traits::kType, of_row(zeros))
                                                      : Traits::zero_point(codec, uint8_t(zeros[row]));
    const float scale = Traits::scale(codec, of_row(packed + codec.scales_at + group * codec.scale_stride)) *
                        gemv_lowering(Traits::kType);
    float sum = 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const float centered = float(bytes >> 8 * byte & 0xff) - zero * (odd ? Codes::kOddGain : 1);
      sum = fmaf(centered * scale, x.irregular_value(half, j, byte), sum);
    }
    (odd ? sums[1] : sums[0]) += sum;
  }
  const RowParts parts = swap_for_row(__float_as_uint(sums[0]), __float_as_uint(sums[1]));
  return __uint_as_float(parts.own) + __uint_as_float(parts.other);
}

template <class Traits>
__global__ void __maxnreg__(Traits::kRegisters)
    sm75_gemv_int8(const __grid_constant__ typename Traits::Token::Params p, const __grid_constant__ GemvTmaMaps tma) {
  if constexpr (ptx::kHasType<Traits::kType>) {
    using Epilogue = typename Traits::Epilogue;
    const int warp = ptx::warp_index(), warps = p.tile.consumer_warps;
    if constexpr (ptx::kArch == 90) {
      if (warp == warps) GemvTmaPipeline::prepare(p, tma);
    }
    const typename Traits::Token token(p);
    if (!token.exists()) return ptx::pdl_wait();
    const GemvTiles tiles(p, token.expert(), token.cta());

    // The weights load before the PDL wait, and all else after it. On Hopper, the last warp is their producer.
    if constexpr (ptx::kArch == 90) {
      if (warp == warps) return GemvTmaPipeline::produce(p, tma, tiles);
    }
    Epilogue::prefetch(p, token.expert(), tiles);
    typename Traits::Pipeline pipeline(p, tiles, warp);
    typename Traits::Activations x(p, token.input_row(), gemv_warp_memory(p, warp));
    const uint32_t sums_at = gemv_warp_memory(p, warp) + kGemvSumsAt + 4 * ptx::lane_index();
    const auto sync_consumers = [&] { ptx::sync_threads<1>(32 * warps); };

    for (int first = tiles.first; first < tiles.end; first += p.gemv.batch_tiles) {
      const int count = min(p.gemv.batch_tiles, tiles.end - first);
      if (first > tiles.first) sync_consumers();  // The epilogue of the last batch has read the sums.
#pragma unroll 1
      for (int i = 0; i < count; ++i) ptx::store_shared(sums_at + i * kGemvSumBytes, 0u);
      ptx::pdl_wait();
      if (first == tiles.first) pipeline.start();
      x.start_at(warp);
      Epilogue::load_terms(p, token, warp, first - tiles.of_expert, count);

      // The main loop. An irregular k-block has the unit 0, and so adds nothing here.
      bool has_irregular = false;
      with_gemv_mainloop<Traits>(p, warp, [&](const auto& mainloop) {
#pragma unroll 1
        for (int round = 0; round < p.gemv.rounds; ++round) {
          if (round * warps + warp >= p.weight.k_blocks) return pipeline.skip(count);
          const float unit = x.advance();
          has_irregular |= unit == 0;
          uint32_t b[4];
          x.load_digits(b);
          mainloop.run(pipeline, b, unit, sums_at, count);
        }
      });

      const float squares = x.squares();
#pragma unroll 1
      for (int k_block = warp; has_irregular && k_block < p.weight.k_blocks; k_block += warps) {
        x.start_at(k_block);
        if (x.advance() != 0) continue;
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          add_to_sum(sums_at + i * kGemvSumBytes, multiply_floats<Traits>(p.weight, x, k_block, first + i), 1);
        }
      }

      Epilogue::write_squares(p, warp, squares);
      sync_consumers();
      Epilogue::reduce_and_store(p, token.output_row(), warp, first - tiles.of_expert, count);
    }
  }
}

}  // namespace humming
