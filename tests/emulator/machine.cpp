// Built without sanitizers, for speed and because it switches stacks. It checks its own accesses.
#include "machine.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr uint32_t kSharedStart = 1024;  // the driver's part comes first
constexpr int kRankShift = 24, kNan = 0xff;

struct Meeting {
  int arrived = 0, round = 0;
};

struct TransactionBarrier {
  int arrivals, missing, bytes = 0, parity = 0;
  std::deque<std::function<void()>> in_flight;

  void count(int arrived, int more_bytes) {
    require(missing >= arrived, "more arrivals than an mbarrier expects");
    missing -= arrived;
    bytes += more_bytes;
    require(std::abs(bytes) < 1 << 20, "an mbarrier's byte count is out of range");
    if (missing == 0 && bytes == 0) {
      missing = arrivals;
      parity ^= 1;
    }
  }
};

struct Block {
  dim3 index;
  int rank, live;
  std::vector<char> memory;
  Meeting named[16];
  std::map<uint32_t, TransactionBarrier> barriers;
};

// A thread's asynchronous operations, each with the number of the group that it is committed in.
template <class Operation>
struct Groups {
  std::vector<std::pair<int, Operation>> issued;
  int committed = 0;

  void issue(const Operation& operation) { issued.emplace_back(committed, operation); }

  template <class Finish>
  void retire(int pending, Finish finish) {
    auto next = issued.begin();
    for (; next != issued.end() && next->first < committed - pending; ++next) finish(next->second);
    issued.erase(issued.begin(), next);
  }
};

struct Copy {
  char* to;
  int count;
  std::array<char, 16> bytes;

  void land() const { memcpy(to, &bytes, count); }
};

// One lane's operands of a matrix instruction.
struct LaneOperands {
  void* sums;
  const uint32_t *a, *b;
  uint64_t address;
  int tokens;
  Operands type;
  bool add = true;
  uint64_t a_descriptor = 0;
  uint32_t a_scales = 0, b_scales = 0;
};

struct Warp {
  Meeting meeting;
  LaneOperands lanes[32];
  uint32_t loaded[32][4];
};

struct Fiber {
  void* registers[5];
  std::unique_ptr<char[]> stack;
};

struct Thread {
  Block* block;
  Warp* warp;
  Fiber* fiber;
  int index;
  bool follows_previous_kernel, exited = false;
  const char* waiting_for = nullptr;
  std::function<bool()> may_go_on;
  Groups<Copy> copies;
  Groups<LaneOperands> wgmmas;
  Groups<std::function<void()>> stores;
};

std::vector<Block> cluster;
Meeting cluster_meeting;
int cluster_live;
Thread* self;
Fiber scheduler;
std::function<void()> kernel_body;

// ---- Fibers. swapcontext would make a system call at every switch.

__attribute__((noipa)) void jump_to(Fiber& to) { __builtin_longjmp(to.registers, 1); }

__attribute__((noipa)) void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) jump_to(to);
}

std::deque<Fiber> fibers;

void run_threads_forever() {
  switch_fiber(fibers.back(), scheduler);
  for (;;) {
    kernel_body();
    require(self->copies.issued.empty() && self->wgmmas.issued.empty() && self->stores.issued.empty(),
            "a thread exits with operations in flight");
    self->exited = true;
    --cluster_live;
    if (--self->block->live == 0) {
      for (const auto& [address, barrier] : self->block->barriers) {
        require(barrier.in_flight.empty(), "a block exits while something is on its way to it");
      }
    }
    switch_fiber(*self->fiber, scheduler);
  }
}

__attribute__((noipa)) void add_fiber() {
  constexpr size_t kStackBytes = 96 << 10;
  static ucontext_t context;
  fibers.emplace_back().stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers.back().stack.get(), .ss_size = kStackBytes};
  makecontext(&context, run_threads_forever, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&context);
}

void wait_until(const char* what, std::function<bool()> condition) {
  if (condition()) return;
  self->waiting_for = what;
  self->may_go_on = std::move(condition);
  switch_fiber(*self->fiber, scheduler);
  self->waiting_for = nullptr;
}

// `expected` is read again and again, because it falls when threads exit.
void meet(const char* what, Meeting& meeting, const int& expected) {
  const struct {
    Meeting& meeting;
    const int& expected;
    int round;
  } mine{meeting, expected, meeting.round};
  ++meeting.arrived;
  wait_until(what, [&mine] {
    if (mine.meeting.round == mine.round && mine.meeting.arrived == mine.expected) mine.meeting = {0, mine.round + 1};
    return mine.meeting.round != mine.round;
  });
}

// The last lane to come does the work of all.
template <class Work>
void as_warp(const LaneOperands& operands, Work work) {
  Warp& warp = *self->warp;
  warp.lanes[self->index % 32] = operands;
  if (warp.meeting.arrived == 31) work(warp);
  sync_warp();
}

bool run_warp(Thread* lanes) {
  bool moved = false;
  for (Thread* thread = lanes; thread < lanes + 32; ++thread) {
    self = thread;
    threadIdx.x = thread->index;
    blockIdx = thread->block->index;
    if (thread->exited || (thread->waiting_for && !thread->may_go_on())) continue;
    switch_fiber(scheduler, *thread->fiber);
    moved = true;
  }
  return moved;
}

void run_cluster(bool dependent) {
  static std::mt19937 random;
  const int count = cluster_live = cluster.size() * blockDim.x;
  while (int(fibers.size()) < count) add_fiber();
  std::vector<Warp> warps(count / 32);
  std::vector<Thread> threads;
  std::vector<Thread*> order;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.push_back({&cluster[i / blockDim.x], &warps[i / 32], &fibers[i], int(i % blockDim.x), !dependent});
    if (i % 32 == 0) order.push_back(&threads.back());
  }
  while (cluster_live > 0) {
    std::ranges::shuffle(order, random);
    bool moved = false;
    for (Thread* lanes : order) {
      while (run_warp(lanes)) moved = true;
    }
    if (moved) continue;
    for (Thread* lanes : order) {
      self = std::find_if(lanes, lanes + 31, [](const Thread& thread) { return !thread.exited; });
      if (self->exited) continue;
      std::cerr << "rank " << self->block->rank << " thread " << self->index << ": " << self->waiting_for << "\n";
    }
    self = nullptr;
    fail("deadlock");
  }
  self = nullptr;
}

// ---- Memory

Block& block_of(uint32_t address) {
  require(address >> kRankShift < cluster.size(), "an address is outside the cluster");
  Block& block = cluster[address >> kRankShift];
  require(block.live > 0, "access to a block that has exited");
  return block;
}

char* cluster_memory(uint32_t address, int bytes, int alignment) {
  Block& block = block_of(address);
  const uint32_t at = address % (1 << kRankShift);
  require(at >= kSharedStart && at - kSharedStart + bytes <= block.memory.size(), "shared memory out of bounds");
  require(at % alignment == 0, "misaligned shared memory");
  return block.memory.data() + (at - kSharedStart);
}

const char* global_memory(const void* address, int bytes, int alignment = 16) {
  require(!__asan_region_is_poisoned(const_cast<void*>(address), bytes), "global memory out of bounds");
  require(reinterpret_cast<uintptr_t>(address) % alignment == 0, "misaligned global memory");
  return static_cast<const char*>(address);
}

TransactionBarrier& barrier_at(uint32_t address) {
  auto& barriers = block_of(address).barriers;
  const auto found = barriers.find(address);
  require(found != barriers.end(), "an mbarrier is used before it is initialised");
  return found->second;
}

TransactionBarrier& own_barrier(uint32_t address) {
  shared(address, 8, 8);
  return barrier_at(address);
}

uint32_t swizzle_128(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// Calls visit(offset in shared memory, global address) for each 16 bytes of a box that lie inside the tensor.
template <class Visit>
void for_each_vector(uint32_t box_at, const CUtensorMap& map, int y, int z, int w, Visit visit) {
  require(box_at % 128 == 0, "a box is misaligned in shared memory");
  const uint32_t line = 4 * map.box[0];
  for (uint32_t at = 0; at < line * map.box[1] * map.box[2] * map.box[3]; at += 16) {
    const uint64_t row = y + at / line % map.box[1], plane = z + at / line / map.box[1] % map.box[2];
    const uint64_t volume = w + at / line / map.box[1] / map.box[2];
    if (row >= map.sizes[1] || plane >= map.sizes[2] || volume >= map.sizes[3]) continue;
    const char* global = map.data + row * map.strides[0] + plane * map.strides[1] + volume * map.strides[2] + at % line;
    visit(map.swizzled ? swizzle_128(box_at + at) - box_at : at, global_memory(global, 16));
  }
}

// The 8 words that a wgmma reads of one line of an operand.
void read_line(uint64_t descriptor, int line, uint32_t* words) {
  require(descriptor >> 62 <= 1 && (descriptor >> 49 & 7) == 0, "this swizzle is not emulated");
  const auto field = [&](int at) { return uint32_t(descriptor >> at & 0x3fff) << 4; };
  const uint32_t eight = in_cta(field(0), self->block->rank) + line / 8 * field(32);
  for (int half : {0, 1}) {
    const uint32_t at =
        descriptor >> 62 ? swizzle_128(eight + line % 8 * 128 + 16 * half) : eight + line % 8 * 16 + half * field(16);
    memcpy(words + 4 * half, shared(at, 16, 16), 16);
  }
}

// ---- Arithmetic

int mantissa_of(FloatType type) { return type == FloatType::kFloat16 ? 10 : 7; }
int bias_of(FloatType type) { return type == FloatType::kFloat16 ? 15 : 127; }

const std::vector<float> kHalves = [] {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float value = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
    if (exponent == 31) value = fraction ? NAN : INFINITY;
    values.push_back(bits >> 15 ? -value : value);
  }
  return values;
}();

// The values of each byte as int8, e4m3 and e5m2.
const auto kBytes = [] {
  std::array<std::array<float, 256>, 3> values;
  for (int byte = 0; byte < 256; ++byte) {
    values[0][byte] = int8_t(byte);
    values[1][byte] = minifloat_value(8, 4, byte);
    values[2][byte] = minifloat_value(8, 5, byte);
  }
  return values;
}();

// Lane 4g + t has rows g and g + 8 of A at words t and t + 4 of a fragment, and those rows' sums at 2t and 2t + 1 of
// every 8 columns. `b_column(j, words)` gives the 8 words of column j of B. FP8 sums keep all their bits here.
template <class Column>
void multiply(const LaneOperands (&lanes)[32], Column b_column) {
  const Operands type = lanes[0].type;
  const int per_word = type < Operands::kInt8 ? 2 : 4;
  constexpr int kUnsigned = -1;
  const bool is_unsigned = type == Operands::kUint8ByInt8, is_integer = is_unsigned || type == Operands::kInt8;
  const int a_kind = is_unsigned ? kUnsigned : is_integer ? 0 : type >= Operands::kE5m2ByE4m3 ? 2 : 1;
  const int b_kind = is_integer ? 0 : type == Operands::kE4m3 || type == Operands::kE5m2ByE4m3 ? 1 : 2;
  const auto element = [&](int kind, uint32_t word, int i) -> float {
    if (kind == kUnsigned) return word >> 8 * i & 0xff;
    return per_word == 2 ? widen(FloatType(type), word >> 16 * i) : kBytes[kind][word >> 8 * i & 0xff];
  };
  float a[32][16];  // [k][row]
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < per_word; ++j) {
        a[(i / 2 * 4 + lane % 4) * per_word + j][i % 2 * 8 + lane / 4] = element(a_kind, lanes[lane].a[i], j);
      }
    }
  }
  for (int j = 0; j < lanes[0].tokens; ++j) {
    uint32_t b[8];
    float sums[16] = {};
    b_column(j, b);
    for (int word = 0, k = 0; word < 8; ++word) {
      for (int i = 0; i < per_word; ++i, ++k) {
        const float value = element(b_kind, b[word], i);
        for (int row = 0; row < 16; ++row) sums[row] += a[k][row] * value;
      }
    }
    for (int row = 0; row < 16; ++row) {
      uint32_t& bits = static_cast<uint32_t*>(lanes[row % 8 * 4 + j % 8 / 2].sums)[j / 8 * 4 + row / 8 * 2 + j % 2];
      if (!lanes[0].add) bits = 0;
      bits = is_integer ? bits + int(sums[row]) : std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + sums[row]);
    }
  }
}

const auto kNibbles = [] {
  std::array<float, 16> values;
  for (int code = 0; code < 16; ++code) values[code] = minifloat_value(4, 2, code);
  return values;
}();

// The words lie as they do above. With all selectors at 0, byte j of lane 4g + t is the scale of group j: in A's row
// g + 8t if t is under 2, and in B's column g if t is 0.
void multiply_block_scaled(const LaneOperands (&lanes)[32]) {
  const Operands type = lanes[0].type;
  const int per_word = type == Operands::kMxfp8 ? 4 : 8, group = type == Operands::kNvfp4 ? 16 : 32;
  const auto decode = [&](double* to, uint32_t word, int place, uint32_t scales) {
    const int byte = scales >> place * per_word / group * 8 & 0xff;
    double scale = byte == 0xff ? NAN : std::bit_cast<double>(uint64_t(1023 + byte - 127) << 52);
    if (type == Operands::kNvfp4) scale = byte < 0x80 ? kBytes[1][byte] : NAN;  // The top bit must be clear.
    for (int i = 0; i < per_word; ++i) {
      to[place * per_word + i] =
          scale * (per_word == 4 ? kBytes[1][word >> 8 * i & 0xff] : kNibbles[word >> 4 * i & 15]);
    }
  };
  double a[16][64], b[8][64];
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i)
      decode(a[i % 2 * 8 + g], lanes[lane].a[i], i / 2 * 4 + t, lanes[4 * g + i % 2].a_scales);
    for (int i = 0; i < 2; ++i) decode(b[g], lanes[lane].b[i], i * 4 + t, lanes[4 * g].b_scales);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const double* row = a[i / 2 * 8 + lane / 4];
      static_cast<float*>(lanes[lane].sums)[i] +=
          std::transform_reduce(row, row + 8 * per_word, b[lane % 4 * 2 + i % 2], 0.0);
    }
  }
}

}  // namespace

void fail(const char* fault) {
  std::cerr << "fault: " << fault << "\n";
  if (self) std::cerr << "in block (" << blockIdx.x << ", " << blockIdx.y << "), thread " << threadIdx.x << "\n";
  std::cerr << "case: " << current_case << std::endl;
  std::_Exit(1);
}

double minifloat_value(int bits, int exponent_bits, int code) {
  const int mantissa_bits = bits - 1 - exponent_bits, magnitude = code % (1 << (bits - 1));
  if (bits == 8 && magnitude >= (exponent_bits == 4 ? 0x7f : exponent_bits == 5 ? 0x7c : 0x80)) return NAN;
  const int exponent = magnitude >> mantissa_bits, fraction = magnitude % (1 << mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double value =
      std::ldexp(fraction + (exponent ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  return code == magnitude ? value : -value;
}

float widen(FloatType type, uint16_t bits) {
  return type == FloatType::kFloat16 ? kHalves[bits] : std::bit_cast<float>(uint32_t{bits} << 16);
}

uint16_t narrow(FloatType type, double value) {
  if (std::isnan(value)) return 0x7fff;
  const int mantissa = mantissa_of(type), bias = bias_of(type), sign = std::signbit(value) << 15;
  const int exponent = std::max(int(std::bit_cast<uint64_t>(value) >> 52 & 2047) - 1023, 1 - bias);
  if (exponent > bias) return sign | (2 * bias + 1) << mantissa;
  const double units = std::abs(value) * std::bit_cast<double>(uint64_t(1023 + mantissa - exponent) << 52);
  return sign | (((exponent + bias - 1) << mantissa) + int(std::rint(units)));
}

uint32_t fma_pairs(FloatType type, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (int at : {0, 16}) {
    const double product = double{widen(type, a >> at)} * widen(type, b >> at), addend = widen(type, c >> at);
    double sum = product + addend;
    // An inexact sum is made odd, so that rounding it again gives what one rounding would.
    const double part = sum - product, lost = (product - (sum - part)) + (addend - part);
    if (std::abs(lost) > 0 && std::bit_cast<uint64_t>(sum) % 2 == 0) sum = std::nextafter(sum, lost * INFINITY);
    result |= uint32_t{narrow(type, sum)} << at;
  }
  return result;
}

void launch(dim3 blocks, int threads, int shared_bytes, int size, bool dependent, std::function<void()> kernel) {
  require(threads > 0 && threads <= 1024 && threads % 32 == 0, "illegal block size");
  require(blocks.x > 0 && blocks.y > 0 && blocks.y < 65536 && blocks.z == 1, "illegal grid");
  require(size <= (kDevice.has_clusters() ? 8 : 1) && blocks.y % size == 0, "illegal cluster");
  require(shared_bytes <= kDevice.shared_bytes - kDevice.reserved_shared_bytes, "too much shared memory");
  gridDim = blocks;
  blockDim = dim3(threads);
  threadIdx = dim3(0, 0, 0);
  kernel_body = std::move(kernel);
  static std::mt19937 random;
  const bool backwards = random() % 2;  // A GPU may start CTAs in any order.
  for (unsigned y = 0; y < blocks.y; y += size) {
    for (unsigned turn = 0; turn < blocks.x; ++turn) {
      const unsigned x = backwards ? blocks.x - 1 - turn : turn;
      cluster.assign(size, {});
      for (int rank = 0; rank < size; ++rank) {
        cluster[rank] = {dim3(x, y + rank, 0), rank, threads, std::vector<char>(shared_bytes)};
        memset(cluster[rank].memory.data(), kNan, shared_bytes);
      }
      run_cluster(dependent);
    }
  }
}

void sync_warp() { meet("the rest of its warp", self->warp->meeting, 32); }

uint32_t shuffle(uint32_t value, int source_lane) {
  as_warp({.address = value}, [](Warp& warp) {
    for (int lane = 0; lane < 32; ++lane) warp.loaded[lane][0] = warp.lanes[lane].address;
  });
  return self->warp->loaded[source_lane & 31][0];
}

void sync_block() { meet("__syncthreads", self->block->named[0], self->block->live); }
void sync_cluster() { meet("the cluster barrier", cluster_meeting, cluster_live); }

void sync_named(int barrier, int threads) {
  require(barrier < 16 && threads % 32 == 0, "illegal named barrier");
  meet("a named barrier", self->block->named[barrier], threads);
}

void arrive_named(int barrier, int threads) {
  Meeting& meeting = self->block->named[barrier];
  if (++meeting.arrived == threads) meeting = {0, meeting.round + 1};
}

void pdl_wait() { self->follows_previous_kernel = true; }
void require_pdl_wait() { require(self->follows_previous_kernel, "the previous kernel may still run"); }

uint32_t shared_base() { return self->block->rank << kRankShift | kSharedStart; }
uint32_t in_cta(uint32_t address, int rank) { return rank << kRankShift | address % (1 << kRankShift); }

char* shared(uint32_t address, int bytes, int alignment) {
  require(int(address >> kRankShift) == self->block->rank, "shared memory out of bounds");
  return cluster_memory(address, bytes, alignment);
}

void copy_async(uint32_t to, const void* from, int bytes, bool zeros) {
  Copy copy{shared(to, bytes, bytes), bytes};
  if (!zeros) memcpy(&copy.bytes, global_memory(from, bytes, bytes), bytes);
  memset(copy.to, kNan, bytes);
  self->copies.issue(copy);
}

void cp_async_commit() { ++self->copies.committed; }

void cp_async_wait(int pending) {
  self->copies.retire(pending, [](const Copy& copy) { copy.land(); });
}

void init_barrier(uint32_t barrier, int arrivals) {
  shared(barrier, 8, 8);
  require(arrivals > 0 && arrivals < 1 << 20, "an mbarrier's count is out of range");
  self->block->barriers[barrier] = {arrivals, arrivals};
}

void arrive(uint32_t barrier, int expected_bytes) { own_barrier(barrier).count(1, expected_bytes); }

void expect_tx(uint32_t barrier, int bytes) { own_barrier(barrier).count(0, bytes); }

void arrive_remote(uint32_t address) {
  TransactionBarrier& barrier = barrier_at(address);
  barrier.in_flight.push_back([&barrier] { barrier.count(1, 0); });
}

void cp_async_arrive(uint32_t address) {
  TransactionBarrier& barrier = own_barrier(address);
  barrier.in_flight.push_back([&barrier, copies = std::exchange(self->copies.issued, {})] {
    for (const auto& [group, copy] : copies) copy.land();
    barrier.count(1, 0);
  });
}

void wait_for_phase(uint32_t address, int parity) {
  wait_until("an mbarrier", [&barrier = own_barrier(address), parity] {
    for (; barrier.parity == parity && !barrier.in_flight.empty(); barrier.in_flight.pop_front()) {
      barrier.in_flight.front()();
    }
    return barrier.parity != parity;
  });
}

bool is_phase_done(uint32_t address, int parity) { return own_barrier(address).parity != parity; }

void write_async(uint32_t to, const void* from, int bytes, uint32_t barrier_address) {
  require(bytes > 0 && bytes % 16 == 0, "a bulk copy's size is no multiple of 16");
  require(to >> kRankShift == barrier_address >> kRankShift, "data and its mbarrier are in different blocks");
  char* destination = cluster_memory(to, bytes, 16);
  TransactionBarrier& barrier = barrier_at(barrier_address);
  barrier.in_flight.push_back([&barrier, destination, data = std::string(global_memory(from, bytes), bytes)] {
    memcpy(destination, data.data(), data.size());
    barrier.count(0, -int(data.size()));
  });
  memset(destination, kNan, bytes);
}

void tma_load(uint32_t to, const CUtensorMap& map, int y, int z, int w, uint32_t barrier) {
  if (map.data < packed_weight.data() || map.data >= packed_weight.data() + packed_weight.size()) require_pdl_wait();
  std::vector<char> image(4 * map.box[0] * map.box[1] * map.box[2] * map.box[3]);
  for_each_vector(to, map, y, z, w, [&](uint32_t at, const char* from) { memcpy(&image[at], from, 16); });
  write_async(to, image.data(), image.size(), barrier);
}

void tma_store(const CUtensorMap& map, int y, int z, int w, uint32_t from) {
  require_pdl_wait();
  self->stores.issue([=] {
    for_each_vector(from, map, y, z, w,
                    [&](uint32_t at, const char* to) { memcpy(const_cast<char*>(to), shared(from + at, 16, 16), 16); });
  });
}

void tma_store_commit() { ++self->stores.committed; }

void tma_store_wait(int pending) {
  self->stores.retire(pending, [](const auto& store) { store(); });
}

void ldmatrix(uint32_t* to, int count, uint32_t from) {
  as_warp({.address = from}, [count](Warp& warp) {
    for (int row = 0; row < 8 * count; ++row) {
      const char* data = shared(warp.lanes[row].address, 16, 16);
      for (int t = 0; t < 4; ++t) memcpy(&warp.loaded[row % 8 * 4 + t][row / 8], data + 4 * t, 4);
    }
  });
  std::copy_n(self->warp->loaded[self->index % 32], count, to);
}

void mma(Operands type, void* sums, const uint32_t* a, const uint32_t* b) {
  as_warp({sums, a, b, 0, 8, type}, [](Warp& warp) {
    multiply(warp.lanes, [&](int j, uint32_t* column) {
      for (int word = 0; word < 8; ++word) column[word] = warp.lanes[4 * j + word % 4].b[word / 4];
    });
  });
}

void mma_block_scaled(Operands type, void* sums, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
                      uint32_t b_scales) {
  as_warp({.sums = sums, .a = a, .b = b, .type = type, .a_scales = a_scales, .b_scales = b_scales},
          [](Warp& warp) { multiply_block_scaled(warp.lanes); });
}

void wgmma(Operands type, int tokens, void* sums, const uint32_t* a, uint64_t a_descriptor, uint64_t b_descriptor,
           bool add) {
  self->wgmmas.issue({sums, a, nullptr, b_descriptor, tokens, type, add, a_descriptor});
}

void wgmma_commit() {
  sync_warp();
  ++self->wgmmas.committed;
}

// A warp's 16 rows depend on no other warp of the warpgroup.
void wgmma_wait(int pending) {
  sync_warp();
  self->wgmmas.retire(pending, [](const LaneOperands& operands) {
    as_warp(operands, [descriptor = operands.address](Warp& warp) {
      for (const LaneOperands& lane : warp.lanes) require(lane.address == descriptor, "a warp's descriptors differ");
      for (int lane = 0; lane < 32; ++lane) {
        LaneOperands& own = warp.lanes[lane];
        if (own.a) continue;
        uint32_t words[2][8];
        for (int i : {0, 1}) read_line(own.a_descriptor, self->index / 32 % 4 * 16 + 8 * i + lane / 4, words[i]);
        for (int i = 0; i < 4; ++i) warp.loaded[lane][i] = words[i % 2][i / 2 * 4 + lane % 4];
        own.a = warp.loaded[lane];
      }
      multiply(warp.lanes, [&](int j, uint32_t* column) { read_line(descriptor, j, column); });
    });
  });
}

}  // namespace emulator
