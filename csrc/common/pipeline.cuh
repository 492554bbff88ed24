// The producer-consumer pipeline over stages of shared memory, synchronized by mbarriers.
#pragma once

#include "common/pipeline.h"
#include "common/ptx.cuh"

namespace humming {

// One thread's position in a pipeline. Each stage has a full barrier, which counts the producers and their bytes, and
// an empty barrier, which counts the consumers' threads. One arrival for each warp would be no faster, and
// compute-sanitizer's racecheck could not follow it.
template <int kBarriersAt, class Layout = const PipelineLayout&>
class Pipeline {
 public:
  HUMMING_DEVICE explicit Pipeline(const PipelineLayout& layout, uint32_t base = ptx::shared_base())
      : layout_(layout), base_(base) {}

  // A whole warp calls this. The instruction takes one address for a warp, and needs a fence after each branch.
  HUMMING_DEVICE void init_barriers(int producers, int consumers) const {
    if (!ptx::elect_one()) return;
    constexpr int kTogether = 4;
#pragma unroll 1
    for (int first = 0; first < layout_.stages; first += kTogether) {
#pragma unroll
      for (int i = 0; i < 2 * kTogether; ++i)
        ptx::init_barrier(full_barrier() + 16 * first + 8 * i, i % 2 ? consumers : producers);
    }
  }

  HUMMING_DEVICE int stage() const { return stage_; }
  HUMMING_DEVICE uint32_t data() const { return base_ + layout_.data_at + stage_ * layout_.stage_bytes; }
  HUMMING_DEVICE uint32_t full_barrier() const { return base_ + kBarriersAt + 16 * stage_; }
  HUMMING_DEVICE uint32_t empty_barrier() const { return full_barrier() + 8; }

  HUMMING_DEVICE void wait_until_full() const { ptx::wait_for_phase(full_barrier(), phase_); }

  // Testing a barrier takes tens of cycles, so it pays to test early, and to wait only if the test failed.
  HUMMING_DEVICE bool is_next_full() const {
    Pipeline next = *this;
    next.advance();
    return ptx::is_phase_done(next.full_barrier(), next.phase_);
  }

  // A new barrier reports its previous phase as done, so the producer does not wait in the prologue.
  HUMMING_DEVICE void wait_until_empty() const { ptx::wait_for_phase(empty_barrier(), phase_ ^ 1); }

  HUMMING_DEVICE void advance() {
    if (++stage_ != layout_.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

 private:
  Layout layout_;
  const uint32_t base_;
  int stage_ = 0, phase_ = 0;
};

using WeightPipeline = Pipeline<kWeightBarriersAt>;

// Spaces out the loads of a pipeline's prologue. Under PDL the previous kernel is still running then. If all the loads
// were issued at once, they would queue for microseconds in front of its loads and stores, which this kernel waits for.
class ProloguePacer {
 public:
  HUMMING_DEVICE ProloguePacer(int stages, int stage_cycles)
      : due_(ptx::cycles() - kHeadStart), left_(stages), stage_cycles_(stage_cycles) {}

  // A barrier, if one is given, ends the pacing. It should tell that the previous kernel has left.
  template <class... Barrier>
  HUMMING_DEVICE void wait_for_turn(Barrier... barrier) {
    if (left_ <= 0) return;
    ptx::sleep_until(due_, barrier...);
    due_ += stage_cycles_;
    --left_;
  }

 private:
  static constexpr int kHeadStart = 500;

  uint32_t due_;
  int left_;
  const int stage_cycles_;
};

}  // namespace humming
