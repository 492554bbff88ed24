// Finishing a split of K inside a block or a cluster.
#pragma once

#include "gemm/scheduler.cuh"

namespace humming {

// Adds up the teams that share a tile's rows: the k groups of every block in the cluster. Octet j belongs to block
// j % cluster_split. Each team posts its sums to the owners' inboxes, which replace the rings, and the owners add them
// in a fixed order. An inbox is [row tile][owned octet][team][lane] float4.
class SumExchange {
 public:
  HUMMING_DEVICE SumExchange(const GemmParams& p, Team team, int tokens, int threads)
      : p_(p), team_(team), octets_(ceil_div(tokens, 8)), threads_(threads) {}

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
      writer.store({total.x, total.y, total.z, total.w}, 8 * (owned * p_.cluster_split + rank()));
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
    return p_.teams_abreast * kTeamTiles * owned * (teams() - p_.k_groups) * kOctetBytes;
  }

  const GemmParams& p_;
  const Team team_;
  const int octets_, threads_;
};

}  // namespace humming
