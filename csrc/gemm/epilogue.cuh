// From a warp's fp32 sums to the output. Sums come in *octets* of 16 rows x 8 tokens, four values a lane: the even
// row at tokens 2t and 2t + 1, then the odd row.
#pragma once

#include "common/pair.cuh"
#include "gemm/scheduler.cuh"

namespace humming {

// Scales and stores one tile of 16 rows. A lane owns two adjacent outputs of a token, so no transposition is needed.
template <FloatType kType>
class RowWriter {
 public:
  // Brings what the constructor loads into L2. Holding it in registers through the main loop would cost too many.
  static HUMMING_DEVICE void prefetch(const GemmParams& p, int first_row) {
    if (first_row >= p.n) return;
    ptx::prefetch(p.row_factors + first_row + ptx::lane_index() % kTileRows);
    if (p.bias) ptx::prefetch(p.bias + first_row);
  }

  HUMMING_DEVICE RowWriter(const GemmParams& p, int first_row) : row_(first_row + ptx::lane_index() / 4 * 2) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const bool inside = row_ + odd < p.n;
      factor_[odd] = inside ? __ldcg(p.row_factors + row_ + odd) : 0;
      bias_[odd] = inside && p.bias ? __ldcg(p.bias + row_ + odd) : 0;
    }
  }

  // Stores consecutive octets.
  template <int kSums>
  HUMMING_DEVICE void store(const GemmParams& p, int first_token, const float (&sums)[kSums]) const {
    const int token = first_token + ptx::lane_index() % 4 * 2, tokens = row_ < p.n ? p.m - token : 0;
    uint16_t* y = p.y + token * p.y_stride + row_;
    if (ptx::kArch < 90 && p.partial_sums) {
      const int64_t stride = p.row_blocks * kBlockRows;
      float* partial = p.partial_sums + (int64_t{blockIdx.y} * p.m + token) * stride + row_;
      for_each_token(partial, stride, tokens, sums, [&](float* to, float even, float odd) {
        *reinterpret_cast<float2*>(to) = {even * factor(p, 0), odd * factor(p, 1)};
      });
    } else if (p.paired_stores) {
      for_each_token(y, p.y_stride, tokens, sums,
                     [&](uint16_t* to, float even, float odd) { ptx::store_global(to, finish(p, even, odd)); });
    } else {
      for_each_token(y, p.y_stride, tokens, sums, [&](uint16_t* to, float even, float odd) {
        const uint32_t pair = finish(p, even, odd);
        to[0] = pair;
        if (row_ + 1 < p.n) to[1] = pair >> 16;
      });
    }
  }

 private:
  using Pair = ptx::Pair<kType>;

  template <class Element, int kSums, class Store>
  static HUMMING_DEVICE void for_each_token(Element* to, int64_t stride, int tokens, const float (&sums)[kSums],
                                            Store store) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4, to += 8 * stride) {
      if (2 * i >= tokens) return;
      ptx::forget_origin(to);
      store(to, sums[i], sums[i + 2]);
      if (2 * i + 1 < tokens) store(to + stride, sums[i + 1], sums[i + 3]);
    }
  }

  HUMMING_DEVICE float factor(const GemmParams& p, int odd) const { return factor_[odd] * p.codec.row_gain[odd]; }

  HUMMING_DEVICE uint32_t finish(const GemmParams& p, float even, float odd) const {
    return Pair::round(fmaf(even, factor(p, 0), Pair::widen(bias_[0])), fmaf(odd, factor(p, 1), Pair::widen(bias_[1])));
  }

  const int row_;
  float factor_[2];
  uint16_t bias_[2];
};

// Adds up the teams that share a tile's rows: the k groups of every block in the cluster. Octet j belongs to block
// j % cluster_split. Each team posts its sums to the owners' inboxes, which replace the rings, and the owners add them
// in a fixed order. An inbox is [row tile][owned octet][team][lane] float4.
class SumExchange {
 public:
  HUMMING_DEVICE SumExchange(const GemmParams& p, Team team, Tile tile, int tile_tokens, int threads)
      : p_(p), team_(team), first_token_(tile.first_token), threads_(threads) {
    octets_ = ceil_div(min(tile_tokens, p.m - tile.first_token), 8);
  }

  static HUMMING_DEVICE bool is_needed(const GemmParams& p) { return p.k_groups * p.cluster_split > 1; }

  // Called by one thread, before the block's first barrier.
  static HUMMING_DEVICE void init_barrier() {
    if constexpr (ptx::kArch >= 90) ptx::init_barrier(barrier(), 1);
  }

  // Waits until no team reads a ring any more.
  HUMMING_DEVICE void open() const {
    if constexpr (ptx::kArch >= 90) {
      if (clustered()) {
        if (threadIdx.x == 0) ptx::arrive_expecting(barrier(), remote_bytes());
        return ptx::sync_cluster();
      }
    }
    ptx::sync_threads<kBarrier>(threads_);
  }

  template <int kSums>
  HUMMING_DEVICE void post(int row_tile, const float (&sums)[kSums]) const {
    uint32_t to = inbox(row_tile) + (rank() * p_.k_groups + team_.k_group) * kOctetBytes;
    int owner = 0;
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      if (i / 4 >= octets_) break;
      const float4 octet = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      if (owner == rank()) {
        ptx::store_shared(to, octet);
      } else if constexpr (ptx::kArch >= 90) {
        ptx::store_remote(ptx::in_block(to, owner), octet, ptx::in_block(barrier(), owner));
      }
      if (++owner == p_.cluster_split) owner = 0, to += teams() * kOctetBytes;
    }
  }

  // Waits until this block's inbox is complete.
  HUMMING_DEVICE void close() const {
    ptx::sync_threads<kBarrier>(threads_);
    if constexpr (ptx::kArch >= 90) {
      if (clustered()) ptx::wait_for_phase(barrier(), 0);
    }
  }

  template <class Writer>
  HUMMING_DEVICE void collect(int row_tile, const Writer& writer) const {
    for (int owned = team_.k_group; owned * p_.cluster_split + rank() < octets_; owned += p_.k_groups) {
      const uint32_t from = inbox(row_tile) + owned * teams() * kOctetBytes;
      float4 total = ptx::load_shared_float4(from);
#pragma unroll 4
      for (int team = 1; team < teams(); ++team) {
        const float4 part = ptx::load_shared_float4(from + team * kOctetBytes);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      writer.store(p_, first_token_ + 8 * (owned * p_.cluster_split + rank()), {total.x, total.y, total.z, total.w});
    }
  }

 private:
  static constexpr int kBarrier = 1, kOctetBytes = 32 * sizeof(float4), kTeamTiles = kBlockRows / kTileRows;

  HUMMING_DEVICE bool clustered() const { return p_.cluster_split > 1; }
  HUMMING_DEVICE int rank() const { return clustered() ? blockIdx.y : 0; }
  HUMMING_DEVICE int teams() const { return p_.k_groups * p_.cluster_split; }
  static HUMMING_DEVICE uint32_t barrier() { return ptx::shared_base() + kInboxBarrierAt; }

  HUMMING_DEVICE uint32_t inbox(int row_tile) const {
    const int tile = team_.row_group * kTeamTiles + row_tile;
    return ptx::shared_base() + kDataAt + tile * p_.inbox_octets * teams() * kOctetBytes +
           ptx::lane_index() * sizeof(float4);
  }

  HUMMING_DEVICE int remote_bytes() const {
    int owned = p_.inbox_octets;
    while (owned > 0 && (owned - 1) * p_.cluster_split + rank() >= octets_) --owned;
    return p_.row_groups * kTeamTiles * owned * (teams() - p_.k_groups) * kOctetBytes;
  }

  const GemmParams& p_;
  const Team team_;
  const int first_token_, threads_;
  int octets_;
};

}  // namespace humming
