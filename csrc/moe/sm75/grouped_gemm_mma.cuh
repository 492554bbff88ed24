// The mma.sync kernel runs experts by taking another scheduler, loader of activations and epilogue.
#pragma once

#include "gemm/sm75/gemm_mma.cuh"
#include "moe/epilogue.cuh"

namespace humming {

template <class Instance>
struct GroupedMmaTraits : MmaTraits<Instance> {
  using Base = MmaTraits<Instance>;
  using Params = typename Base::WeightLoader::template Params<ExpertParams>;
  using Scheduler = GroupedScheduler<Base::kBlockM, false, kScalesFp4Tokens<typename Base::Dequantizer>>;
  using ActivationCopier = GatherCopier<Base::kStageSwizzles, Base::kBlockM, Base::kRowBytes>;
  using Epilogue = GroupedEpilogue<typename Base::WeightLoader, Scheduler, Base::kBlockM>;
};

}  // namespace humming
