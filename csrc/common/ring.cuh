// Rings of shared-memory stages.
#pragma once

#include "common/ptx.cuh"
#include "common/ring.h"

namespace humming {

// One thread's view of a ring that bulk copies fill. Each stage has a *full* barrier, which counts the producers and
// their bytes, and after it an *empty* one, which counts the consumers' threads. One lane for each warp
// would be no faster, and compute-sanitizer's racecheck could not follow it.
template <int kBarriersAt, class Shape = const RingShape&>
class BulkRing {
 public:
  HUMMING_DEVICE explicit BulkRing(const RingShape& shape, uint32_t base = ptx::shared_base())
      : shape_(shape), base_(base) {}

  // Called by a whole warp.
  HUMMING_DEVICE void init_barriers(int producers, int consumers) const {
    const int lane = ptx::lane_index();
    if (lane < 2 * shape_.stages) ptx::init_barrier(full_barrier() + 8 * lane, lane % 2 ? consumers : producers);
  }

  HUMMING_DEVICE int stage() const { return stage_; }
  HUMMING_DEVICE uint32_t data() const { return base_ + shape_.data_at + stage_ * shape_.stage_bytes; }
  HUMMING_DEVICE uint32_t full_barrier() const { return base_ + kBarriersAt + 16 * stage_; }
  HUMMING_DEVICE uint32_t empty_barrier() const { return full_barrier() + 8; }

  HUMMING_DEVICE void wait_until_full() const { ptx::wait_for_phase(full_barrier(), phase_); }

  // Asking takes tens of cycles, so it pays to ask early, and to wait only if the answer was no.
  HUMMING_DEVICE bool is_next_full() const {
    BulkRing next = *this;
    next.advance();
    return ptx::is_phase_done(next.full_barrier(), next.phase_);
  }

  // A fresh barrier reports its previous phase as done, so the producer's first lap does not wait.
  HUMMING_DEVICE void wait_until_empty() const { ptx::wait_for_phase(empty_barrier(), phase_ ^ 1); }

  HUMMING_DEVICE void advance() {
    if (++stage_ == shape_.stages) stage_ = 0, phase_ ^= 1;
  }

 private:
  Shape shape_;
  const uint32_t base_;
  int stage_ = 0, phase_ = 0;
};

// Spaces out the copies of a ring's first lap. Asked for at once, they would queue for microseconds in front of the
// loads and stores that the previous kernel still has to do, and this one waits for those.
class FirstLap {
 public:
  HUMMING_DEVICE FirstLap(int stages, int stage_cycles)
      : due_(ptx::cycles() - kHeadStart), left_(stages), stage_cycles_(stage_cycles) {}

  HUMMING_DEVICE void wait_for_turn() {
    if (left_ > 0) ptx::sleep_until(due_), due_ += stage_cycles_, --left_;
  }

 private:
  static constexpr int kHeadStart = 500;

  uint32_t due_;
  int left_;
  const int stage_cycles_;
};

using WeightRing = BulkRing<kWeightBarriersAt>;

}  // namespace humming
