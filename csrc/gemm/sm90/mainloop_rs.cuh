// The main loop of a consumer warpgroup on RS wgmma. It takes packed weights and activations from their pipelines,
// dequantizes the weights into registers, and multiplies.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/loaders/tma_activations.cuh"
#include "gemm/promotion.cuh"
#include "gemm/traits.cuh"

namespace humming {

template <class Instance>
struct MainloopRsTraits : WgmmaTraits<Instance> {
  static constexpr int kWgmmasPerCommit = Instance::kConfig.wgmmas_per_commit;
  static constexpr int kPartialM = Instance::kConfig.partial_m;
  static constexpr bool kWide = Instance::kConfig.is_wide();
  static constexpr bool kPersistent = Instance::kConfig.persistent;
  static constexpr bool kCanQuantize = Instance::kConfig.can_quantize;
  static constexpr int kLiveRegisters = 32;  // that the kernel needs during the main loop, for other things
  static constexpr bool kDrainsEveryKBlock = false;
  static constexpr bool kGathers = false;  // Its activations may come by cp.async.
  // A generic codec has main loops for groups of 16, 32, 64 and 128 columns. Wide tiles hide the fetching of scales.
  static constexpr int kGroupLoops = Instance::kConfig.block_m <= 64 ? 4 : Instance::kConfig.block_m <= 128 ? 2 : 1;
  using Accumulator = typename WgmmaTraits<Instance>::Dequantizer::AccumulatorType[Instance::kConfig.block_m / 2];
};

template <class Traits>
class MainloopRs {
  using Dequantizer = typename Traits::Dequantizer;
  using Accumulator = typename Traits::Accumulator;

 public:
  HUMMING_DEVICE MainloopRs(const typename Traits::Params& p, const WarpTile& warp)
      : p_(p),
        warp_(warp),
        base_(ptx::uniform(ptx::shared_base())),
        packed_tile_at_(warp.packed_tile_at(p)),
        weights_(p.shared.weights, base_),
        activations_(p, base_),
        dequantizer_(Traits::WeightLoader::template make_dequantizer<typename Traits::Scheduler>(p, warp)) {
    swizzle_units_ = p.tile.stage_tokens * kSwizzleBytes / 16;
    first_unit_ = ptx::descriptor_address(base_ + kDataAt) + Traits::kStageSwizzles * warp_.k_slice * swizzle_units_;
  }

  // Adds a tile's product to the accumulator, which is ready after drain(). A tile gets the narrowest wgmma that covers
  // its tokens. All such choices are made outside the loops.
  template <class Tile>
  HUMMING_DEVICE void run(Accumulator& acc, const Tile& tile) {
    const int k_blocks = tile.end_k_block() - tile.first_k_block() - warp_.k_slice;
    if constexpr (!Traits::kPersistent) {
      if (!Dequantizer::kPromotes) {
        ptx::fence_operand(acc);
        ptx::wgmma_fence();
      }
      if (k_blocks <= 0) return;
    }
    if constexpr (Dequantizer::kScalesOperands) {
      dequantizer_.set_largest_scales(Traits::WeightLoader::largest_scales(p_.weight, warp_.first_row(tile)));
    }
    Traits::with_width(tile.tokens(), [&](auto width) HUMMING_INLINE {
      constexpr int kWidth = width.value;
      if constexpr (!Dequantizer::kPromotes) {
        dequantizer_.template with_constant_group<Traits::kGroupLoops>([&] { accumulate<kWidth>(acc, k_blocks); });
      } else if constexpr (Dequantizer::kOnePass) {
        with_index<Traits::kWide ? 3 : 2>(int(interval_scales(p_.x, p_.weight.codec)), [&](auto scales) {
          accumulate_with_promotion<kWidth, IntervalScales(scales.value)>(acc, k_blocks);
        });
      } else if (dequantizer_.has_constant_loop()) {
        with_index<2>(p_.x.groups > 0, [&](auto has_groups) HUMMING_INLINE {
          constexpr auto kScales = has_groups.value ? IntervalScales::kRowsAndTokens : IntervalScales::kRows;
          dequantizer_.template with_constants<has_groups.value>(
              [&](Dequantizer& dequantizer, auto operands, auto interval) HUMMING_INLINE {
                accumulate_intervals<kWidth, operands.value, interval.value, kScales>(acc, dequantizer, k_blocks);
              });
        });
      } else {
        accumulate_with_promotion<kWidth, IntervalScales::kAtRunTime>(acc, k_blocks);
      }
    });
  }

  HUMMING_DEVICE void drain(Accumulator& acc) {
    if constexpr (!Dequantizer::kPromotes && !kRunDrains) wait_for_wgmmas<Traits::kBlockM>(acc);
  }

 private:
  static constexpr bool kSharesBarriers = Traits::kSharesBarriers;
  static constexpr bool kRunDrains = Traits::kMinM < Traits::kBlockM || Traits::kDrainsEveryKBlock;  // before drain()
  static constexpr int kFragments = Dequantizer::kFragments, kSwizzleFragments = kSwizzleBytes / kFragmentBytes;

  // The tensor cores add straight into the accumulator. One batch of A fragments is dequantized while they work on the
  // batch before it.
  template <int kWidth>
  HUMMING_DEVICE void accumulate(Accumulator& acc, int k_blocks) {
    constexpr int kBatch = Traits::kWgmmasPerCommit, kStageFragments = Traits::kStageSwizzles * kSwizzleFragments;
    // If operands are in flight when a loop repeats, ptxas reserves their registers outside that loop too. Only the
    // widest loop can afford that. The others wait at the end of each k-block, while other warpgroups go on.
    constexpr bool kDrains = Traits::kDrainsEveryKBlock || kWidth < Traits::kBlockM;
    constexpr bool kLoadsAhead = Dequantizer::kScalesOperands;  // Its tables are built while the wgmmas run.
    const auto dequantize = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) dequantizer_.decode(first + i, batches_[first / kBatch % 2][i]);
    };
    load_weights();
    dequantize(0);
    stage_in_use_ = 0;
    bool has_weights = false, has_activations = false;
    do {
#pragma unroll
      for (int first = 0; first < kFragments; first += kBatch) {
        const int in_stage = first % kStageFragments;
        const bool ends_k_block = first + kBatch == kFragments, ends_stage = in_stage + kBatch == kStageFragments;
        auto& batch = batches_[first / kBatch % 2];
        if (first > 0) dequantize(first);
        if (in_stage == 0 && !has_activations) wait_for_activations();
        if (ends_k_block) has_weights = weights_.is_next_full();
        if (!kSharesBarriers && ends_stage) has_activations = activations_.is_next_full();

        const uint64_t b = descriptor(in_stage / kSwizzleFragments * swizzle_units_);
        ptx::fence_operand(batch);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int fragment = (first + i) % kSwizzleFragments;
          ptx::Wgmma<kWidth>::template run_rs<Dequantizer::kOperands>(acc, batch[i], b + 2 * fragment, 1);
        }
        ptx::wgmma_commit();

        if (ends_k_block) release_weights();
        if ((first > 0 || !kDrains) && !(kLoadsAhead && ends_k_block)) ptx::wgmma_wait<1>();
        if (in_stage == 0) activations_.release(stage_in_use_, first > 0 || (!kDrains && stage_in_use_));
        if (ends_stage) advance_activations();
      }
      weights_.advance();
      k_blocks -= k_slices();
      if (k_blocks > 0) {
        load_weights(has_weights);
        if (kLoadsAhead) ptx::wgmma_wait<1>();
        dequantize(0);
      }

      if (kDrains) wait_for_wgmmas<kWidth>(acc);
    } while (k_blocks > 0);
    if (kRunDrains && !kDrains) wait_for_wgmmas<kWidth>(acc);
  }

  // The warpgroup waits for each partial accumulator and promotes it, while other warpgroups keep the tensor cores
  // busy. Promotion takes as long as their wgmmas do, so the widest tiles do all other work while their own wgmmas run.
  // The last k-block then loads its own weights a second time, which spares a branch.
  template <int kWidth, IntervalScales kScales>
  HUMMING_DEVICE void accumulate_with_promotion(Accumulator& acc, int k_blocks) {
    constexpr bool kInteger = Dequantizer::kOperands == Operands::kInt8;
    constexpr int kPartials = kWidth > Traits::kPartialM ? 2 : 1;
    constexpr int kPartialM = kPartials == 1 ? kWidth : round_up(kWidth / 2, kInteger ? 16 : 8);
    static_assert(kPartials * kPartialM <= Traits::kBlockM, "the partial accumulators exceed the tile");
    constexpr int kRegisters = Traits::kConsumerRegisters ? Traits::kConsumerRegisters : Traits::kRegisters;
    constexpr int kOperandRegisters = (kPartials + 1) * kPartialM / 2 + 4 * kFragments;
    constexpr int kSpareRegisters = kRegisters - kOperandRegisters - (kInteger ? 64 : Traits::kLiveRegisters);
    constexpr bool kWorksAhead = !kSharesBarriers && Dequantizer::kOnePass;
    using TilePromotion = Promotion<kPartialM / 2, kScales, std::max(kSpareRegisters, 0) / 2>;

    if (kWorksAhead) {
      load_weights();
      wait_for_activations();
    }
    uint64_t b = descriptor(0);
    stage_in_use_ = 0;
    bool has_weights = false;
    do {
      k_blocks -= k_slices();
      const bool is_last = k_blocks <= 0;
      const uint32_t x_scales = x_scales_at();
      if (!kWorksAhead && !has_weights) weights_.wait_until_full();
      fence_gathered();
#pragma unroll 1
      for (int pass = 0; pass < dequantizer_.passes(); ++pass) {
        if (!kWorksAhead) dequantizer_.load(weights_.data() + packed_tile_at_, pass);
        uint32_t a[kFragments][4] = {}, partial[kPartialM / 2];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          if (dequantizer_.covers(i)) dequantizer_.decode(i, a[i]);
        }
        if (!kWorksAhead && pass == 0) {
          wait_for_activations();
          b = descriptor(0);
        }
        ptx::fence_operand(a);
#pragma unroll
        for (int i = 0; i < kPartials; ++i) {
          multiply_interval<kPartialM>(partial, a, b + i * kPartialM * kSwizzleBytes / 16);
          const TilePromotion promotion(p_.x, dequantizer_, x_scales, Traits::kBlockM, i * kPartialM);
          if (kWorksAhead && i == 0) {
            activations_.release(stage_in_use_, stage_in_use_ != 0);
            if (!is_last) advance_weights();
          }
          if (kWorksAhead && i == kPartials - 1) {
            advance_activations();
            if (!is_last) {
              weights_.wait_until_full();
              wait_for_activations();
            }
            b = descriptor(0);
          }
          if (!kWorksAhead && Dequantizer::kOnePass) has_weights = weights_.is_next_full();
          ptx::wgmma_wait<0>();
          if (kWorksAhead && i == kPartials - 1) dequantizer_.load(weights_.data() + packed_tile_at_);
          ptx::fence_operand(partial);
          promotion.add(acc, partial);
        }
      }
      if (!kWorksAhead) {
        advance_activations();
        advance_weights();
        activations_.release(stage_in_use_);
      }
    } while (k_blocks > 0);
    if (kWorksAhead) {
      advance_weights();
      activations_.release(stage_in_use_);
    }
  }

  // The same for a generic codec, whose k-block may have several promotion intervals. Two partial accumulators take
  // turns, so that the tensor cores fill one while the warpgroup promotes the other.
  template <int kWidth, Operands kOperands, int kInterval, IntervalScales kScales>
  HUMMING_DEVICE void accumulate_intervals(Accumulator& acc, Dequantizer& dequantizer, int k_blocks) {
    constexpr int kPartialM = std::min(kWidth, kWidth > 64 ? 64 : 32), kParts = kWidth / kPartialM;
    constexpr int kIntervalFragments = kInterval / kFragmentBytes, kTurns = kBlockK / kInterval * kParts;
    using TurnPromotion = Promotion<kPartialM / 2, kScales>;
    bool has_weights = false;
    do {
      const uint32_t x_scales = x_scales_at();
      if (!has_weights) weights_.wait_until_full();
      fence_gathered();
      dequantizer.load(weights_.data() + packed_tile_at_);
      wait_for_activations();
      const uint64_t b = descriptor(0);
      uint32_t a[kFragments][4], partials[2][kPartialM / 2];
      TurnPromotion promotions[2];
#pragma unroll
      for (int turn = 0; turn <= kTurns; ++turn) {
        const int interval = turn / kParts, first_token = turn % kParts * kPartialM;
        const int first = interval * kIntervalFragments, end = first + kIntervalFragments;
        if (turn < kTurns) {
          if (first_token == 0) {
            if (interval > 0) dequantizer.begin_pass(interval);
#pragma unroll
            for (int i = first; i < end; ++i) {
              dequantizer.decode(i, a[i]);
              ptx::fence_operand(a[i]);
            }
          }
          ptx::wgmma_fence();
#pragma unroll
          for (int i = first; i < end; ++i) {
            const uint64_t tokens = b + first_token * kSwizzleBytes / 16 + 2 * i;
            ptx::Wgmma<kPartialM>::template run_rs<kOperands>(partials[turn % 2], a[i], tokens, i > first);
          }
          ptx::wgmma_commit();
          promotions[turn % 2] = TurnPromotion(p_.x, dequantizer, x_scales, Traits::kBlockM, first_token);
          if (turn == 0) continue;
          ptx::wgmma_wait<1>();
        } else {
          has_weights = weights_.is_next_full();
          ptx::wgmma_wait<0>();
        }
        ptx::fence_operand(partials[1 - turn % 2]);
        promotions[1 - turn % 2].add(acc, partials[1 - turn % 2]);
      }
      advance_activations();
      advance_weights();
      activations_.release(stage_in_use_);
      k_blocks -= k_slices();
    } while (k_blocks > 0);
  }

  HUMMING_DEVICE uint32_t x_scales_at() const {
    return base_ + p_.shared.scales.data_at + x_stage() * p_.shared.scales.stage_bytes +
           warp_.k_slice * p_.x.groups * Traits::kBlockM * sizeof(float);
  }

  // Issues the wgmmas of the dequantizer's current promotion interval. The first one overwrites `partial`.
  template <int kWidth>
  HUMMING_DEVICE void multiply_interval(uint32_t* partial, uint32_t (&a)[kFragments][4], uint64_t b) const {
    dequantizer_.with_operands([&](auto operands) {
      dequantizer_.with_interval([&](auto first, auto count) {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = first.value; i < first.value + count.value; ++i) {
          ptx::Wgmma<kWidth>::template run_rs<operands.value>(partial, a[i], b + 2 * i, i > first.value);
        }
        ptx::wgmma_commit();
      });
    });
  }

  template <int kWidth>
  HUMMING_DEVICE void wait_for_wgmmas(Accumulator& acc) {
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) ptx::fence_operand(acc[i]);
    activations_.release(stage_in_use_, Traits::kPersistent);
  }

  HUMMING_DEVICE int k_slices() const { return Traits::kCanSliceK ? p_.tile.k_slices : 1; }

  HUMMING_DEVICE void load_weights(bool known_to_be_full = false) {
    if (!known_to_be_full) weights_.wait_until_full();
    fence_gathered();
    dequantizer_.load(weights_.data() + packed_tile_at_);
  }

  // cp.async writes through the generic proxy, and wgmma reads through the async proxy. The PTX ISA requires a fence
  // between them (section "Async Proxy" of wgmma). The threads that copy do not wait, so they cannot issue it.
  HUMMING_DEVICE void fence_gathered() const {
    if (Traits::kGathers && !p_.x.by_tma) ptx::fence_proxy_async();
  }

  // With shared barriers, the weights are released together with the activations.
  HUMMING_DEVICE void release_weights() const {
    if (!kSharesBarriers) ptx::arrive(weights_.empty_barrier());
  }

  HUMMING_DEVICE void advance_weights() {
    release_weights();
    weights_.advance();
  }

  HUMMING_DEVICE void wait_for_activations() const {
    if (!kSharesBarriers) activations_.wait_until_full();
  }

  HUMMING_DEVICE void advance_activations() {
    stage_in_use_ = kSharesBarriers ? weights_.empty_barrier() : activations_.empty_barrier();
    activations_.advance();
  }

  HUMMING_DEVICE int x_stage() const {
    return kSharesBarriers && !Traits::kCanQuantize ? weights_.stage() : activations_.stage();
  }

  HUMMING_DEVICE uint64_t descriptor(uint32_t units) const {
    return ptx::swizzled_descriptor(first_unit_ + x_stage() * (p_.shared.activations.stage_bytes / 16u) + units);
  }

  const GemmParams& p_;
  const WarpTile warp_;
  const uint32_t
      base_;  // of shared memory. It has passed through a shuffle, so it is not fetched anew in each k-block.
  const int packed_tile_at_;
  WeightPipeline weights_;
  ActivationConsumer<Traits> activations_;
  Dequantizer dequantizer_;
  uint32_t batches_[2][Traits::kWgmmasPerCommit ? Traits::kWgmmasPerCommit : 1][4];
  uint32_t swizzle_units_, first_unit_;  // in a descriptor's units of 16 bytes
  uint32_t stage_in_use_;                // the empty barrier of the stage that wgmmas in flight may still read
};

}  // namespace humming
