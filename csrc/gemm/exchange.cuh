// Finishing a split of K inside a block or a cluster.
#pragma once

#include <algorithm>

#include "gemm/scheduler.cuh"

namespace humming {

// Adds up the teams that share a tile's rows: the k groups of every block in the cluster. It moves a warp's sums in
// *parcels* of four to a lane. Each block owns a run of the parcels, and each of its k groups a share of that run. All
// teams post their sums to the owners' inboxes, and the owners add them in a fixed order.
//
// An inbox replaces the rings. It is [warp][team][owned parcel][lane] float4.
class SumExchange {
 public:
  HUMMING_DEVICE SumExchange(const GemmParams& p, Team team, int threads) : p_(p), team_(team), threads_(threads) {}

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
  HUMMING_DEVICE void post(int warp, const float (&sums)[kSums]) const {
    const uint32_t first = place(warp, rank() * p_.k_groups + team_.k_group);
#pragma unroll
    for (int parcel = 0; parcel < kSums / 4; ++parcel) {
      const float4 values = {sums[4 * parcel], sums[4 * parcel + 1], sums[4 * parcel + 2], sums[4 * parcel + 3]};
      const int owner = parcel * p_.inbox.owned_reciprocal >> 16;
      const uint32_t to = first + (parcel - owner * p_.inbox.owned) * kParcelBytes;
      const bool exists = parcel < p_.inbox.parcels;
      ptx::store_shared_if(exists && owner == rank(), to, values);
      if constexpr (ptx::kArch >= 90) ptx::store_remote_if(exists && owner != rank(), owner, to, values, barrier());
    }
  }

  // Waits until this block's inbox is complete.
  HUMMING_DEVICE void close() const {
    ptx::sync_threads<kBarrier>(threads_);
    if constexpr (ptx::kArch >= 90) {
      if (clustered()) ptx::wait_for_phase(barrier(), 0);
    }
  }

  // Stores this team's share of kSums. Several parcels go together, since one alone would be all latency.
  template <int kSums, class Writer>
  HUMMING_DEVICE void collect(int warp, const Writer& writer) const {
    constexpr int kTogether = std::clamp(kSums / 8, 1, 8);
    const int end = min((team_.k_group + 1) * p_.inbox.share, owned());
#pragma unroll 1
    for (int first = team_.k_group * p_.inbox.share; first < end; first += kTogether) {
      float totals[4 * kTogether];
#pragma unroll
      for (float& total : totals) total = -0.f;
#pragma unroll 2
      for (int team = 0; team < teams(); ++team) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const float4 part = ptx::load_shared_float4(place(warp, team) + min(first + i, end - 1) * kParcelBytes);
          totals[4 * i] += part.x, totals[4 * i + 1] += part.y, totals[4 * i + 2] += part.z,
              totals[4 * i + 3] += part.w;
        }
      }
      writer.store(totals, rank() * p_.inbox.owned + first, end - first);
    }
  }

 private:
  static constexpr int kBarrier = 1, kTeamWarps = kBlockRows / kTileRows;

  HUMMING_DEVICE bool clustered() const { return ptx::kArch >= 90 && p_.cluster_split > 1; }
  HUMMING_DEVICE int rank() const { return clustered() ? blockIdx.y : 0; }
  HUMMING_DEVICE int teams() const { return p_.k_groups * p_.cluster_split; }
  HUMMING_DEVICE int owned() const { return max(min(p_.inbox.parcels - rank() * p_.inbox.owned, p_.inbox.owned), 0); }
  static HUMMING_DEVICE uint32_t barrier() { return ptx::shared_base() + kInboxBarrierAt; }

  HUMMING_DEVICE uint32_t place(int warp, int team) const {
    const int run = (team_.row_group * kTeamWarps + warp) * teams() + team;
    return ptx::shared_base() + kDataAt + run * p_.inbox.owned * kParcelBytes + ptx::lane_index() * sizeof(float4);
  }

  HUMMING_DEVICE int remote_bytes() const {
    return p_.teams_abreast * kTeamWarps * (teams() - p_.k_groups) * owned() * kParcelBytes;
  }

  const GemmParams& p_;
  const Team team_;
  const int threads_;
};

}  // namespace humming
