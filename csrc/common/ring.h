// Where a ring of stages lies in a block's shared memory.
#pragma once

namespace humming {

constexpr int kMaxBulkStages = 16;  // one warp sets up their 32 barriers
constexpr int kMaxCopyStages = 6;   // of a ring that threads fill themselves

// Barriers come first, at fixed places. The data after them is aligned for 128-byte swizzles.
constexpr int kRingBarrierBytes = 16 * kMaxBulkStages, kDataAt = 1024;
constexpr int kWeightBarriersAt = 0, kActivationBarriersAt = kRingBarrierBytes, kInboxBarrierAt = 2 * kRingBarrierBytes;
constexpr int kTileBarriersAt = kInboxBarrierAt + 16;  // of the expert scheduler
constexpr int kLargestAt = kTileBarriersAt;            // of a dense block that quantizes its own activations

struct RingShape {
  int stages, stage_bytes, data_at;
};

}  // namespace humming
