// A warpgroup's main loop: it takes weights and activations from the two rings, and multiplies them.
#pragma once

#include "common/ring.cuh"
#include "common/wgmma.cuh"
#include "gemm/instances.h"
#include "gemm/promotion.cuh"
#include "gemm/scheduler.cuh"

namespace humming {

template <class Kernel>
using ActivationRing = BulkRing<Kernel::kSharesBarriers ? kWeightBarriersAt : kActivationBarriersAt>;

// A consumer's view of it. Under multicast the other block writes here too, and hears from one lane of each warp.
template <class Kernel>
class ActivationReader : public ActivationRing<Kernel> {
 public:
  HUMMING_DEVICE ActivationReader(const GemmParams& p, uint32_t base) : ActivationRing<Kernel>(p.x_ring, base) {
    if (Kernel::kMulticasts && p.multicast > 1 && ptx::lane_index() == 0) {
      to_partner_ = ptx::in_block(base, 1 - blockIdx.y) - base;
    }
  }

  HUMMING_DEVICE void release(uint32_t barrier, bool wanted = true) const {
    if (wanted) ptx::arrive(barrier);
    if (Kernel::kMulticasts && wanted && to_partner_) ptx::arrive_remote(barrier + to_partner_);
  }

 private:
  uint32_t to_partner_ = 0;  // in that lane: from an address in this block to the same in the other
};

template <class Kernel>
class WgmmaTeam {
  using Reader = typename Kernel::Reader;
  using Sums = typename Reader::Sum[Kernel::kTokens / 2];

 public:
  HUMMING_DEVICE WgmmaTeam(const GemmParams& p, Team team, int warp)
      : p_(p),
        team_(team),
        base_(ptx::uniform(ptx::shared_base())),
        slot_at_(team.slot_at(p)),
        weights_(p.weight_ring, base_),
        activations_(p, base_),
        reader_(Kernel::Source::template make_reader<typename Kernel::Scheduler>(p, team, warp % 4)) {
    line_units_ = p.box_tokens * kLineBytes / 16;
    first_unit_ = ptx::tile_unit(base_ + kDataAt) + Kernel::kStageLines * team.k_group * line_units_;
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
      activations_.release(draining_, Kernel::kPersistent);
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
    bool has_weights = false, has_activations = false;
    do {
#pragma unroll
      for (int first = 0; first < Reader::kFragments; first += kBatch) {
        const int in_stage = first % kStageFragments;
        auto& batch = batches_[first / kBatch % 2];
        if (first > 0) decode(first);
        if (in_stage == 0 && !has_activations) wait_for_activations();
        if (first + kBatch == Reader::kFragments) has_weights = weights_.is_next_full();
        if (!kShared && in_stage + kBatch == kStageFragments) has_activations = activations_.is_next_full();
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
        if (in_stage == 0) activations_.release(draining_, first > 0 || (!Kernel::kExperts && draining_));
        if (in_stage + kBatch == kStageFragments) leave_stage();
      }
      weights_.advance();
      if ((left -= k_groups()) > 0) begin_step(has_weights), decode(0);
      // Operands that are in flight as a loop repeats keep their registers outside it too, once for every width.
      if (Kernel::kExperts) drain<kWidth>(sums);
    } while (left > 0);
  }

  // A team waits for each short sum and promotes it, while other teams keep the tensor cores busy. That takes it as
  // long as their wgmmas run, so in the widest tiles it does all its other work while its own are running. The last
  // step then loads its own slot again, which spares a branch.
  template <int kWidth, SpanScales kScales>
  HUMMING_DEVICE void multiply_and_promote(Sums& totals, int left) {
    constexpr int kUnit = Reader::kOperands == Operands::kInt8 ? 16 : 8;  // of the wider instructions
    constexpr int kParts = kWidth > Kernel::kPartTokens ? 2 : 1;
    constexpr int kPart = kParts == 1 ? kWidth : round_up(kWidth / 2, kUnit);
    constexpr int kSpareRegisters =
        (Kernel::kTaken ? Kernel::kTaken : Kernel::kRegisters) - (kParts + 1) * kPart / 2 - 16;
    constexpr int kOtherRegisters = Reader::kOperands == Operands::kInt8 ? 64 : Kernel::kExperts ? 40 : 32;
    constexpr int kEarlyOctets = std::max(kSpareRegisters - kOtherRegisters, 0) / 2;
    constexpr bool kAhead = !kShared && Reader::kOnePass;
    if (kAhead) begin_step(), wait_for_activations();
    uint64_t b = descriptor(0);
    draining_ = 0;
    bool has_weights = false;
    do {
      const bool is_last = (left -= k_groups()) <= 0;
      const uint32_t step_scales = base_ + p_.scale_ring.data_at + x_stage() * p_.scale_ring.stage_bytes +
                                   team_.k_group * p_.x_groups * Kernel::kTokens * sizeof(float);
      if (!kAhead && !has_weights) weights_.wait_until_full();
#pragma unroll 1
      for (int pass = 0; pass < reader_.passes(); ++pass) {
        if (!kAhead) reader_.load(weights_.data() + slot_at_, pass);
        uint32_t a[Reader::kFragments][4] = {}, part[kPart / 2];
#pragma unroll
        for (int i = 0; i < Reader::kFragments; ++i) {
          if (reader_.covers(i)) reader_.decode(i, a[i]);
        }
        if (!kAhead && pass == 0) wait_for_activations(), b = descriptor(0);
        ptx::pin(a);
#pragma unroll
        for (int i = 0; i < kParts; ++i) {
          multiply_span<kPart>(part, a, b + i * kPart * kLineBytes / 16);
          const Promotion<kPart / 2, kScales, kEarlyOctets> promotion(p_, reader_, step_scales, Kernel::kTokens,
                                                                      i * kPart);
          if (kAhead && i == 0) {
            activations_.release(draining_, draining_ != 0);
            if (!is_last) leave_slot();
          }
          if (kAhead && i == kParts - 1) {
            leave_stage();
            if (!is_last) weights_.wait_until_full(), wait_for_activations();
            b = descriptor(0);
          }
          if (!kAhead && Reader::kOnePass) has_weights = weights_.is_next_full();
          ptx::wgmma_wait<0>();
          if (kAhead && i == kParts - 1) reader_.load(weights_.data() + slot_at_);
          ptx::pin(part);
          promotion.add(totals, part);
        }
      }
      if (!kAhead) leave_stage(), leave_slot(), activations_.release(draining_);
    } while (left > 0);
    if (kAhead) leave_slot(), activations_.release(draining_);
  }

  // Sums over the reader's span.
  template <int kWidth>
  HUMMING_DEVICE void multiply_span(uint32_t* part, uint32_t (&a)[Reader::kFragments][4], uint64_t b) const {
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

  HUMMING_DEVICE void leave_stage() {
    draining_ = kShared ? weights_.empty_barrier() : activations_.empty_barrier();
    activations_.advance();
  }

  HUMMING_DEVICE void begin_step(bool has_weights = false) {
    if (!has_weights) weights_.wait_until_full();
    reader_.load(weights_.data() + slot_at_);
  }

  HUMMING_DEVICE void wait_for_activations() const {
    if (!kShared) activations_.wait_until_full();
  }

  HUMMING_DEVICE int x_stage() const {
    return kShared && !Kernel::kCanQuantize ? weights_.stage() : activations_.stage();
  }

  HUMMING_DEVICE uint64_t descriptor(uint32_t units) const {
    return ptx::swizzled_tile(first_unit_ + x_stage() * (p_.x_ring.stage_bytes / 16u) + units);
  }

  HUMMING_DEVICE void release_weights() const {
    if (!kShared) ptx::arrive(weights_.empty_barrier());
  }

  const GemmParams& p_;
  const Team team_;
  const uint32_t base_;  // of shared memory. Passed through a shuffle, it is not fetched anew in each step.
  const int slot_at_;
  WeightRing weights_;
  ActivationReader<Kernel> activations_;
  Reader reader_;
  uint32_t batches_[2][Kernel::kBatch ? Kernel::kBatch : 1][4];
  uint32_t line_units_, first_unit_;
  uint32_t draining_;  // the empty barrier of the stage that batches in flight may still read
};

}  // namespace humming
