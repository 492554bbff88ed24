// The driver's check of the block-scaled MMAs' stand-ins. It lays out their operands by the table of cute_table.cpp,
// which it reads from its standard input, and compares their sums with a plain product.
#include <array>
#include <iostream>
#include <map>

#include "reference.h"

namespace humming {
namespace {

struct Place {
  int lane, word, bit, index, k;
};

using Table = std::map<std::string, std::vector<Place>>;  // by operand

struct Operand {
  uint32_t words[32][4] = {}, scales[32];
  double values[16][64];

  // CuTe gives each scale to several lanes. By the PTX ISA, selectors of 0 read only the first `scale_lanes` of each
  // four. The other lanes get NaN, and so do the bytes that CuTe leaves unused.
  Operand(Operands type, const std::vector<Place>& code_places, const std::vector<Place>& scale_places,
          int scale_lanes) {
    const bool is_fp8 = type == Operands::kMxfp8, is_nvfp4 = type == Operands::kNvfp4;
    const int group = is_nvfp4 ? 16 : 32;
    int bytes[16][4];
    for (auto& row : bytes) std::ranges::generate(row, [&] { return is_nvfp4 ? below(0x7f) : 120 + below(16); });
    std::ranges::fill(scales, is_nvfp4 ? 0x7f7f7f7f : 0xffffffff);
    for (const Place& at : scale_places) {
      if (at.lane % 4 >= scale_lanes) continue;
      scales[at.lane] = (scales[at.lane] & ~(0xffu << at.bit)) | bytes[at.index][at.k / group] << at.bit;
    }
    for (auto& row : values) std::ranges::fill(row, NAN);
    for (const Place& at : code_places) {
      const int code = is_fp8 ? below(0x7f) | below(2) << 7 : below(16), byte = bytes[at.index][at.k / group];
      words[at.lane][at.word] |= uint32_t(code) << at.bit;
      values[at.index][at.k] = (is_fp8 ? minifloat_value(8, 4, code) : minifloat_value(4, 2, code)) *
                               (is_nvfp4 ? minifloat_value(8, 4, byte) : std::ldexp(1, byte - 127));
    }
  }
};

void check_mma(Operands type, Table& table) {
  const Operand a(type, table["A"], table["SFA"], 2), b(type, table["B"], table["SFB"], 1);
  std::array<std::array<float, 4>, 32> sums;
  for (auto& lane : sums) std::ranges::generate(lane, [] { return between(-1, 1); });
  const auto addends = sums;
  emulator::launch(dim3(1), 32, 0, 1, false, [&] {
    const int lane = threadIdx.x;
    emulator::mma_block_scaled(type, sums[lane].data(), a.words[lane], b.words[lane], a.scales[lane], b.scales[lane]);
  });
  for (const Place& at : table["C"]) {
    double expected = addends[at.lane][at.word], size = 1;
    for (int k = 0; k < (type == Operands::kMxfp8 ? 32 : 64); ++k) {
      expected += a.values[at.index][k] * b.values[at.k][k];
      size += std::abs(a.values[at.index][k] * b.values[at.k][k]);
    }
    emulator::require(std::abs(sums[at.lane][at.word] - expected) <= size * 0x1p-23, "wrong result");
  }
}

}  // namespace

void check_fragments() {
  const std::map<std::string, Operands> types{
      {"mxfp8", Operands::kMxfp8}, {"mxfp4", Operands::kMxfp4}, {"nvfp4", Operands::kNvfp4}};
  std::map<std::string, Table> tables;
  std::string type, operand;
  for (Place at; std::cin >> type >> operand >> at.lane >> at.word >> at.bit >> at.index >> at.k;) {
    tables[type][operand].push_back(at);
  }
  for (auto& [name, table] : tables) {
    emulator::current_case = name;
    for (int round = 0; round < 20; ++round) check_mma(types.at(name), table);
    std::cout << name << ": " << table["C"].size() << " sums" << std::endl;
  }
}

}  // namespace humming
