// A warpgroup's main loop: it takes weights and activations from the two rings, and multiplies them.
#pragma once

#include "common/ring.cuh"
#include "common/wgmma.cuh"
#include "gemm/instances.h"
#include "gemm/promotion.cuh"
#include "gemm/scheduler.cuh"

namespace humming {

using WeightRing = BulkRing<kWeightBarriersAt>;
template <class Kernel>
using ActivationRing = BulkRing<Kernel::kSharesBarriers ? kWeightBarriersAt : kActivationBarriersAt>;

template <class Kernel>
class WgmmaTeam {
  using Reader = typename Kernel::Reader;
  using Sums = typename Reader::Sum[Kernel::kTokens / 2];

 public:
  HUMMING_DEVICE WgmmaTeam(const GemmParams& p, Team team, int warp)
      : p_(p),
        team_(team),
        slot_at_(team.slot_at(p)),
        weights_(p.weight_ring),
        activations_(p.x_ring),
        reader_(p.codec, warp % 4) {
    line_units_ = p.box_tokens * kLineBytes / 16;
    first_unit_ = ptx::tile_unit(ptx::shared_base() + kDataAt) + Kernel::kStageLines * team.k_group * line_units_;
  }

  // Adds a tile's product to the sums, which are ready after drain(). Choices are made outside the loops, and an expert
  // tile gets the narrowest instructions that cover its tokens.
  HUMMING_DEVICE void multiply(Sums& sums, int steps, int tokens) {
    constexpr int kStep = Kernel::kExperts ? Kernel::kWidthStep : Kernel::kTokens;
    const int left = steps - team_.k_group;
    if constexpr (!Kernel::kPersistent) {
      if (!Reader::kPromotes) ptx::pin(sums), ptx::wgmma_fence();
      if (left <= 0) return;
    }
    with_index<Kernel::kTokens / kStep>((tokens - 1) / kStep, [&](auto index) {
      constexpr int kWidth = (index.value + 1) * kStep;
      if constexpr (!Reader::kPromotes) {
        multiply_in_place<kWidth>(sums, left);
      } else if constexpr (Reader::kOnePass) {
        with_index<Kernel::kWide ? 3 : 2>(int(span_scales(p_)), [&](auto scales) {
          multiply_and_promote<kWidth, SpanScales(scales.value)>(sums, left);
        });
      } else {
        multiply_and_promote<kWidth, SpanScales::kFindOut>(sums, left);
      }
    });
  }

  template <int kWidth = Kernel::kTokens>
  HUMMING_DEVICE void drain(Sums& sums) {
    if constexpr (!Reader::kPromotes) {
      ptx::wgmma_wait<0>();
      pin_first<kWidth / 2>(sums);
      if (Kernel::kPersistent) release_activations(draining_);
    }
  }

 private:
  static constexpr bool kShared = Kernel::kSharesBarriers;
  static constexpr int kLineFragments = kLineBytes / kFragmentBytes;

  // One batch of fragments is decoded while the tensor cores work on the one before.
  template <int kWidth>
  HUMMING_DEVICE void multiply_in_place(Sums& sums, int left) {
    constexpr int kBatch = Kernel::kBatch, kStageFragments = Kernel::kStageLines * kLineFragments;
    const auto decode = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) reader_.decode(first + i, batches_[first / kBatch % 2][i]);
    };
    begin_step(), decode(0);
    draining_ = 0;
    do {
#pragma unroll
      for (int first = 0; first < Reader::kFragments; first += kBatch) {
        const int in_stage = first % kStageFragments;
        auto& batch = batches_[first / kBatch % 2];
        if (first > 0) decode(first);
        if (in_stage == 0) wait_for_activations();
        const uint64_t b = descriptor(in_stage / kLineFragments * line_units_);
        ptx::pin(batch);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::Wgmma<kWidth>::template run<Reader::kOperands>(sums, batch[i], b + 2 * ((first + i) % kLineFragments),
                                                              1);
        }
        ptx::wgmma_commit();
        if (first + kBatch == Reader::kFragments) release_weights();
        if (first > 0 || !Kernel::kExperts) ptx::wgmma_wait<1>();
        if (in_stage == 0 && (first > 0 || (!Kernel::kExperts && draining_))) release_activations(draining_);
        if (in_stage + kBatch == kStageFragments) draining_ = activations_empty(), activations_.advance();
      }
      weights_.advance();
      if ((left -= k_groups()) > 0) begin_step(), decode(0);
      // Operands that are in flight as a loop repeats keep their registers outside it too, once for every width.
      if (Kernel::kExperts) drain<kWidth>(sums);
    } while (left > 0);
  }

  // A team waits for each short sum and promotes it, while other teams keep the tensor cores busy. Wide tiles have few
  // teams, so they hide the next step's loads behind the promotion. Their last step loads its own slot again, which
  // spares a branch.
  template <int kWidth, SpanScales kScales>
  HUMMING_DEVICE void multiply_and_promote(Sums& totals, int left) {
    constexpr int kUnit = Reader::kOperands == Operands::kInt8 ? 16 : 8;  // of the wider instructions
    constexpr int kParts = kWidth > Kernel::kPartTokens ? 2 : 1,
                  kPart = kParts == 1 ? kWidth : round_up(kWidth / 2, kUnit);
    constexpr bool kLoadsAhead = Kernel::kWide && Reader::kOnePass;
    if (kLoadsAhead) begin_step();
    do {
      const uint32_t step_scales = ptx::shared_base() + p_.scale_ring.data_at + x_stage() * p_.scale_ring.stage_bytes +
                                   team_.k_group * p_.x_groups * Kernel::kTokens * sizeof(float);
      if (!kLoadsAhead) weights_.wait_until_full();
#pragma unroll 1
      for (int pass = 0; pass < reader_.passes(); ++pass) {
        if (!kLoadsAhead) reader_.load(weights_.data() + slot_at_, pass);
        uint32_t a[Reader::kFragments][4] = {};
#pragma unroll
        for (int i = 0; i < Reader::kFragments; ++i) {
          if (reader_.covers(i)) reader_.decode(i, a[i]);
        }
        const Promotion<kScales> promotion(p_, reader_, step_scales, Kernel::kTokens);
        if (pass == 0) wait_for_activations();
        ptx::pin(a);
        uint32_t part[kPart / 2];
#pragma unroll
        for (int i = 0; i < kParts; ++i) {
          const bool loads = kLoadsAhead && i == kParts - 1;
          multiply_span<kPart>(part, a, i * kPart);
          if (kLoadsAhead && i == 0 && left > 1) leave_slot();
          if (loads && left > 1) weights_.wait_until_full();
          ptx::wgmma_wait<0>();
          if (loads) reader_.load(weights_.data() + slot_at_);
          ptx::pin(part);
          promotion.add(totals, part, i * kPart);
        }
      }
      const uint32_t empty = activations_empty();
      if (kLoadsAhead)
        __syncwarp();
      else
        leave_slot();
      release_activations(empty);
      activations_.advance();
    } while ((left -= k_groups()) > 0);
    if (kLoadsAhead) leave_slot();
  }

  // Sums of kWidth tokens from `token` on, over the reader's span.
  template <int kWidth>
  HUMMING_DEVICE void multiply_span(uint32_t* part, uint32_t (&a)[Reader::kFragments][4], int token) const {
    const uint64_t b = descriptor(token * kLineBytes / 16);
    reader_.with_operands([&](auto operands) {
      reader_.with_span([&](auto first, auto count) {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = first.value; i < first.value + count.value; ++i) {
          ptx::Wgmma<kWidth>::template run<operands.value>(part, a[i], b + 2 * i, i > first.value);
        }
        ptx::wgmma_commit();
      });
    });
  }

  template <int kCount>
  static HUMMING_DEVICE void pin_first(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) ptx::pin(sums[i]);
  }

  HUMMING_DEVICE int k_groups() const { return Kernel::kPersistent ? 1 : p_.k_groups; }
  HUMMING_DEVICE void leave_slot() { release_weights(), weights_.advance(); }

  HUMMING_DEVICE void begin_step() {
    weights_.wait_until_full();
    reader_.load(weights_.data() + slot_at_);
  }

  HUMMING_DEVICE void wait_for_activations() const {
    if (!kShared) activations_.wait_until_full();
  }

  HUMMING_DEVICE int x_stage() const {
    return kShared && !Kernel::kCanQuantize ? weights_.stage() : activations_.stage();
  }
  HUMMING_DEVICE uint32_t activations_empty() const {
    return kShared ? weights_.empty_barrier() : activations_.empty_barrier();
  }

  HUMMING_DEVICE uint64_t descriptor(uint32_t units) const {
    return ptx::swizzled_tile(first_unit_ + x_stage() * (p_.x_ring.stage_bytes / 16u) + units);
  }

  // One lane arrives for its warp, once every lane has read its part.
  HUMMING_DEVICE void release_weights() const {
    __syncwarp();
    if (!kShared && ptx::lane_index() == 0) ptx::arrive(weights_.empty_barrier());
  }

  HUMMING_DEVICE void release_activations(uint32_t barrier) const {
    const int lane = ptx::lane_index();
    if (Kernel::kMulticasts && p_.multicast > 1) {
      if (lane < 2) ptx::arrive_remote(ptx::in_block(barrier, lane));
    } else if (lane == 0) {
      ptx::arrive(barrier);
    }
  }

  const GemmParams& p_;
  const Team team_;
  const int slot_at_;
  WeightRing weights_;
  ActivationRing<Kernel> activations_;
  Reader reader_;
  uint32_t batches_[2][Kernel::kBatch ? Kernel::kBatch : 1][4];
  uint32_t line_units_, first_unit_;
  uint32_t draining_;  // the empty barrier of the stage that batches in flight may still read
};

}  // namespace humming
