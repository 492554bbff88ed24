// Where the barriers and the stages of a CTA's pipelines lie in shared memory.
#pragma once

namespace humming {

constexpr int kMaxTmaStages = 16;
constexpr int kMaxCpAsyncStages = 6;

// The mbarriers come first, at fixed offsets. The data after them is aligned for the 128-byte swizzle.
constexpr int kWeightBarriersAt = 0;
constexpr int kActivationBarriersAt = 16 * kMaxTmaStages;
constexpr int kReductionBarrierAt = 32 * kMaxTmaStages;
constexpr int kTileBarriersAt = kReductionBarrierAt + 16;  // The grouped scheduler uses these.
constexpr int kTokenMaximaAt = kTileBarriersAt;            // A dense CTA that quantizes its activations uses these.
constexpr int kDataAt = 1024;

struct PipelineLayout {
  int stages, stage_bytes, data_at;
};

}  // namespace humming
