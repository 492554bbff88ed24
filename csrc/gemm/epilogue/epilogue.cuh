// The epilogue of every kernel. It takes a warp's accumulator through four stages:
//
//   Scale       turns it into floats, and applies what is linear and may therefore precede the reduction.
//   Reduction   adds up the parts of K, under sliced-K and split-K.
//   Functor     computes outputs from complete sums.
//   Store       calls the functor as it goes, rounds to 16 bits, and writes.
//
// Each stage is constructed from the kernel's argument, the scheduler's tile and the warp's place in that tile. The
// constructors only issue loads, so a kernel builds the epilogue while its last MMAs still run.
//
// An accumulator *fragment* is 16 rows by 8 tokens. A lane holds four of its values: the even row at tokens 2t and
// 2t + 1, and then the odd row.
#pragma once

#include "gemm/epilogue/functors.cuh"
#include "gemm/epilogue/reduce.cuh"
#include "gemm/epilogue/scale.cuh"
#include "gemm/epilogue/store.cuh"
#include "gemm/epilogue/stream_k.cuh"

namespace humming {

template <class Scale, class Reduction, class Functor, class Store>
class Epilogue {
 public:
  using Values = float[Scale::kValues];
  static constexpr bool kCanReduce = !std::is_same_v<Reduction, NoReduction>;

  template <class Params, class Tile>
  static HUMMING_DEVICE void prefetch(const Params& p, const Tile& tile, const WarpTile& warp) {
    Functor::prefetch(p, tile, warp);
  }

  template <class Params, class Tile>
  HUMMING_DEVICE Epilogue(const Params& p, const Tile& tile, const WarpTile& warp)
      : functor_(p, tile, warp), scale_(p, tile, warp), reduction_(p, tile, warp), store_(p, tile, warp) {}

  // Runs all stages for the kCount MMA tiles of a warp.
  template <int kCount = 1, class Accumulator>
  static HUMMING_DEVICE void run(const Epilogue* each, const Accumulator* acc) {
    Values values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) each[i].scale(acc[i], values[i]);
    if constexpr (kCanReduce) {
      if (each->must_reduce()) return reduce_and_store<kCount>(each, values);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) each[i].store(values[i]);
  }

  // A persistent kernel calls the stages itself, because a reduction overwrites its pipelines and so ends its loop.
  template <class Accumulator>
  HUMMING_DEVICE void scale(const Accumulator& acc, Values& values) const {
    scale_.apply(acc, values);
  }

  HUMMING_DEVICE bool must_reduce() const { return reduction_.is_needed(); }

  // All the MMA tiles of a warp go together, because a reduction synchronizes the CTA.
  template <int kCount = 1>
  static HUMMING_DEVICE void reduce_and_store(const Epilogue* each, const Values* values) {
    each->reduction_.begin();
#pragma unroll
    for (int i = 0; i < kCount; ++i) each[i].reduction_.send(values[i]);
    each->reduction_.wait();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      each[i].reduction_.template add_up<Scale::kValues>([&](const auto&... part) { each[i].store(part...); });
    }
  }

  // After a reduction, `range` is the first fragment and the number of fragments that `sums` holds.
  template <class Sums, class... Range>
  HUMMING_DEVICE void store(const Sums& sums, Range... range) const {
    functor_.with_function([&](const auto& function) { store_.write(function, sums, range...); });
  }

 private:
  const Functor functor_;
  const Scale scale_;
  const Reduction reduction_;
  const Store store_;
};

template <class WeightLoader, int kBlockM, bool kCanQuantize = false>
using DenseEpilogue = Epilogue<TokenScale<WeightLoader, kBlockM, kCanQuantize>, ClusterSplitK,
                               ChannelScaleBias<WeightLoader>, DirectStore<WeightLoader>>;

}  // namespace humming
