// The store of a fused layer, which applies an activation function or adds a residual to the functor's outputs.
//
// Every dense kernel has this code beside its plain store, so only the usual cases are unrolled. The rest share a loop.
#pragma once

#include "common/lanes.cuh"
#include "gemm/params.h"

namespace humming {

// Where a lane's run of adjacent rows belongs. A run that is not wanted may lie outside the output.
struct RunPlace {
  int token, row;
  bool wanted;
};

// Stores an even row and the next one, in any alignment. `residual` is null if it has been added already.
//
// Pass `wanted` instead of branching around the call. After such a branch, ptxas treats a persistent kernel's whole
// loop over tiles as divergent, and its main loop loses the uniform registers.
HUMMING_DEVICE void store_fused_pair(const GemmParams& p, FloatType dtype, int token, int row, float2 pair,
                                     const uint16_t* residual, bool wanted = true) {
  const bool gated = p.y.activation.is_gated();
  const int outputs = gated || row + 1 == p.weight.n ? 1 : 2;
#pragma unroll 1
  for (int second = 0; second < outputs; ++second) {
    const int column = gated ? row / 2 : row + second;
    float output[] = {second ? pair.y : pair.x};
    if (!p.y.activation.is_identity()) activate(p.y.activation, output, {gated ? pair.y : 1});
    if (residual && wanted) output[0] += widen(dtype, __ldcg(residual + token * p.y.residual_stride + column));
    ptx::store_global_if(wanted, p.y.data + token * p.y.stride + column, uint16_t(round_pair(dtype, output[0], 0)));
  }
}

// A lane's pairs of adjacent rows come in runs of kRunPairs. pair_of(sums, j) gives the outputs of pair j, and
// locate(i) the place of run i. No lane of the warp wants more than its first `runs` runs.
template <int kRunPairs, bool kIsA8, int kValues, class PairOf, class Locate>
HUMMING_DEVICE void store_fused(const GemmParams& p, FloatType dtype, const float (&sums)[kValues], int runs,
                                PairOf pair_of, Locate locate) {
  constexpr int kRuns = kValues / 2 / kRunPairs;
  // The runs whose residuals are loaded at once. Tiles of 65 to 128 tokens have the fewest registers to spare, and the
  // widest tiles of 8-bit activations have the most.
  constexpr int kTogether = (kValues > 64 ? (kIsA8 ? 32 : 8) : kValues > 32 ? 4 : 8) / kRunPairs;
  const auto outputs_of = [&](int pair) { return pair_of(sums, pair); };
  const OutputParams& y = p.y;
  const auto address = [](const uint16_t* first, int token, int64_t stride) {
    return ptx::row_address(first, token, uint32_t(stride) * 2);
  };
  if (y.residual && y.alignment >= 2 * kRunPairs) {
    using Run = std::conditional_t<kRunPairs == 1, uint32_t, uint2>;
#pragma unroll
    for (int first = 0; first < kRuns; first += kTogether) {
      if (first >= runs) return;
      // The residual may be the output, so the compiler would not move a load ahead of a store by itself.
      Run words[kTogether];
#pragma unroll
      for (int i = first; i < min(first + kTogether, kRuns); ++i) {
        const RunPlace at = locate(i);
        const char* from = address(y.residual + at.row, at.token, y.residual_stride);
        words[i - first] = at.wanted ? __ldcg(reinterpret_cast<const Run*>(from)) : Run{};
      }
#pragma unroll
      for (int i = first; i < min(first + kTogether, kRuns); ++i) {
        const auto add = [&](uint32_t& word, float2 pair) {
          word = round_pair(dtype, pair.x + widen(dtype, word), pair.y + widen(dtype, word >> 16));
        };
        if constexpr (kRunPairs == 1) {
          add(words[i - first], outputs_of(i));
        } else {
          add(words[i - first].x, outputs_of(2 * i));
          add(words[i - first].y, outputs_of(2 * i + 1));
        }
        const RunPlace at = locate(i);
        ptx::store_global_if(at.wanted, address(y.data + at.row, at.token, y.stride), words[i - first]);
      }
    }
  } else if (y.activation.is_gated() && LogisticGate::covers(y.activation.kind) && y.alignment >= kRunPairs) {
    const LogisticGate gate(y.activation.kind);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (i % min(kTogether, 8) == 0 && i >= runs) return;
      const float2 first = outputs_of(kRunPairs * i), last = outputs_of(kRunPairs * i + kRunPairs - 1);
      const std::conditional_t<kRunPairs == 1, uint16_t, uint32_t> bits =
          round_pair(dtype, gate(first.x, first.y), kRunPairs == 1 ? 0 : gate(last.x, last.y));
      const RunPlace at = locate(i);
      ptx::store_global_if(at.wanted, address(y.data + at.row / 2, at.token, y.stride), bits);
    }
  } else {
    // The loop indexes a copy, which goes into local memory and leaves the registers to the activation functions.
    // In narrower A8 tiles the compiler would move the promoted accumulator there too, so they shift registers instead.
    constexpr bool kShifts = kIsA8 && kValues <= 64;
    float copies[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) copies[i] = sums[i];
#pragma unroll 1
    for (int i = 0; i < min(runs, kRuns) * kRunPairs; ++i) {
      const float2 pair = !kShifts ? pair_of(copies, i) : i % 2 ? pair_of(copies, 1) : pair_of(copies, 0);
      if (kShifts && i % 2) {
#pragma unroll
        for (int j = 4; j < kValues; ++j) copies[j - 4] = copies[j];
      }
      const RunPlace at = locate(i / kRunPairs);
      const int row = at.row + 2 * (i % kRunPairs);
      store_fused_pair(p, dtype, at.token, row, pair, y.residual, at.wanted && row < p.weight.n);
    }
  }
}

// Brings the residual of 16 rows into L2 at once, so that its loads do not wait for DRAM one after another.
HUMMING_DEVICE void prefetch_residual(const GemmParams& p, int token, int row) {
  if (p.y.residual && row < p.weight.n) ptx::prefetch(p.y.residual + token * p.y.residual_stride + row);
}

}  // namespace humming
