// The experts' stages of the epilogue: a functor with the activation function, and a store that scatters to the rows of
// the tokens' routes. Both work on 16 tokens at a time, of which a lane holds four.
#pragma once

#include "gemm/epilogue/epilogue.cuh"
#include "moe/scheduler.cuh"

namespace humming {

constexpr int kStoreTokens = 16, kLaneTokens = kStoreTokens / 4;

// Applies the scales of rows and tokens, the bias, the activation function and the route's weight. Under a gated
// function, a lane's two rows are a gate and its up row, and make one output.
template <class WeightLoader>
class ScaleBiasActivation {
 public:
  template <class Params, class Tile>
  static HUMMING_DEVICE void prefetch(const Params& p, const Tile& tile, const WarpTile& warp) {
    WeightLoader::RowTerms::prefetch(p, tile.expert(), warp.first_row(tile));
  }

  template <class Params, class Tile>
  HUMMING_DEVICE ScaleBiasActivation(const Params& p, const Tile& tile, const WarpTile& warp)
      : p_(p), terms_(p, tile.expert(), warp.first_row(tile)) {}

  // The two usual cases have unrolled code of their own. All others share a loop, because otherwise every activation
  // function would be compiled for every value.
  template <class Body>
  HUMMING_DEVICE void with_function(Body body) const {
    const Terms terms{p_,
                      {terms_.factor(0), terms_.factor(1)},
                      {terms_.offset(0), terms_.offset(1)},
                      {terms_.bias(0), terms_.bias(1)}};
    if (p_.epilogue == ExpertEpilogue::kAny) return body(Function<ExpertEpilogue::kAny>{terms});
    with_index<2>(int(p_.epilogue), [&](auto kind) { body(Function<ExpertEpilogue(kind.value)>{terms}); });
  }

 private:
  struct Terms {
    const ExpertParams& p;
    float factors[2], offsets[2], biases[2];
  };

  template <ExpertEpilogue kKind>
  struct Function : Terms {
    static constexpr bool kUnrolled = kKind != ExpertEpilogue::kAny, kGivesPairs = kKind == ExpertEpilogue::kPairs;

    // Hands the outputs of a lane's `row` and the next to store.put(column, route, one or two outputs).
    template <class Store>
    HUMMING_DEVICE void operator()(const TokenEntry* tokens, const float* sums, int row, const Store& store) const {
      const bool weighs_input = kKind == ExpertEpilogue::kAny && this->p.weight_on_input;
      float even[kLaneTokens], odd[kLaneTokens], weights[kLaneTokens];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        const float factor = tokens[i].scale * (weighs_input ? tokens[i].weight : 1);
        weights[i] = weighs_input ? 1 : tokens[i].weight;
        even[i] = scale(sums[i / 2 * 4 + i % 2], 0, factor);
        odd[i] = scale(sums[i / 2 * 4 + i % 2 + 2], 1, factor);
      }
      if constexpr (kKind == ExpertEpilogue::kPairs) {
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i)
          store.put(row, tokens[i].route, even[i] * weights[i], odd[i] * weights[i]);
      } else if constexpr (kKind == ExpertEpilogue::kGatedSilu) {
        activate({ActivationKind::kSilu}, even, odd);
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) store.put(row / 2, tokens[i].route, even[i]);
      } else {
        const bool gated = this->p.activation.gating != Gating::kNone;
        const int outputs = gated || row + 1 == this->p.weight.n ? 1 : 2;
#pragma unroll 1
        for (int second = 0; second < outputs; ++second) {
          float a[kLaneTokens], b[kLaneTokens];
#pragma unroll
          for (int i = 0; i < kLaneTokens; ++i) {
            a[i] = second ? odd[i] : even[i];
            b[i] = gated ? odd[i] : 1;
          }
          activate(this->p.activation, a, b);
          const int column = gated ? row / 2 : row + second;
#pragma unroll
          for (int i = 0; i < kLaneTokens; ++i) store.put(column, tokens[i].route, a[i] * weights[i]);
        }
      }
    }

    HUMMING_DEVICE float scale(float sum, int odd, float token_factor) const {
      if (!WeightLoader::Dequantizer::kIsA8) return fmaf(sum, this->factors[odd] * token_factor, this->biases[odd]);
      return fmaf(fmaf(sum, this->factors[odd], this->offsets[odd]), token_factor, this->biases[odd]);
    }
  };

  const ExpertParams& p_;
  const typename WeightLoader::RowTerms terms_;
};

template <class WeightLoader, class Scheduler>
class ScatterStore {
 public:
  HUMMING_DEVICE ScatterStore(const GemmParams& p, const Scheduler& tile, const WarpTile& warp)
      : y_(p.y), weight_(p.weight), tile_(tile), row_(WeightLoader::lane_row(warp.first_row(tile))) {}

  template <class Function, int kValues>
  HUMMING_DEVICE void write(const Function& function, const float (&sums)[kValues]) const {
    if (row_ >= weight_.n) return;
    if constexpr (Function::kUnrolled) {
#pragma unroll
      for (int first = 0; first < 2 * kValues; first += kStoreTokens) {
        const bool checks = first == kStoreTokens || (first > 0 && first % 32 == 0);  // Later rounds go in pairs.
        if (checks && first >= tile_.tokens()) return;
        write_tokens(function, sums + first / 2, first);
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < tile_.tokens(); first += kStoreTokens) {
        float chosen[2 * kLaneTokens];
        with_index<2 * kValues / kStoreTokens>(first / kStoreTokens, [&](auto index) {
#pragma unroll
          for (int i = 0; i < 2 * kLaneTokens; ++i) chosen[i] = sums[2 * kLaneTokens * index.value + i];
        });
        write_tokens(function, chosen, first);
      }
    }
  }

  HUMMING_DEVICE void put(int column, int route, float low, float high) const {
    store(column, route, round(low, high));
  }
  HUMMING_DEVICE void put(int column, int route, float value) const { store(column, route, uint16_t(round(value, 0))); }

 private:
  template <class Function>
  HUMMING_DEVICE void write_tokens(const Function& function, const float* sums, int first) const {
    TokenEntry tokens[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = first + i / 2 * 8 + ptx::lane_index() % 4 * 2 + i % 2;
      tokens[i] = tile_.template entry<WeightLoader::Dequantizer::kIsA8>(token);
    }
    function(tokens, sums, row_, *this);
  }

  HUMMING_DEVICE uint32_t round(float low, float high) const {
    return round_pair(WeightLoader::Dequantizer::dtype(weight_.codec), low, high);
  }

  template <class Bits>
  HUMMING_DEVICE void store(int column, int route, Bits bits) const {
    ptx::store_global_if(route >= 0, ptx::row_address(y_.data + column, route, y_.stride * sizeof(uint16_t)), bits);
  }

  const OutputParams& y_;
  const WeightParams& weight_;
  const Scheduler& tile_;
  const int row_;
};

template <class WeightLoader, class Scheduler, int kBlockM, class Store = ScatterStore<WeightLoader, Scheduler>>
using GroupedEpilogue = Epilogue<NoScale<WeightLoader, kBlockM>, NoReduction, ScaleBiasActivation<WeightLoader>, Store>;

}  // namespace humming
