#include <bit>
#include <cctype>
#include <map>
#include <regex>

#include "bench/options.h"

namespace humming::bench {
namespace {

using Names = std::map<std::string, std::string>;

const Names kPresets{{"nvfp4", "float4e2m1-g16-scale:float8e4m3"},
                     {"mxfp4", "float4e2m1-g32-scale:float8e8m0"},
                     {"mxfp6", "float6e2m3-g32-scale:float8e8m0"},
                     {"mxfp8", "float8e4m3-g32-scale:float8e8m0"}};
const Names kAliases{{"fp4", "float4e2m1"},
                     {"fp6", "float6e2m3"},
                     {"fp8", "float8e4m3"},
                     {"afp8", "afloat8e4m3"},
                     {"block", "b128x128"}};

// The fields of a format's code, in its order (format.h), with their widths.
const std::vector<std::pair<std::string, int>> kFields{{"bits", 4},
                                                       {"exponent_bits", 3},
                                                       {"dtype", 1},
                                                       {"scale_type", 3},
                                                       {"zero_point", 2},
                                                       {"second_scale", 2},
                                                       {"reordered", 1},
                                                       {"group_units", 14},
                                                       {"group_size_n", 14},
                                                       {"input_type", 2},
                                                       {"input_scale", 3},
                                                       {"power_of_two", 1},
                                                       {"input_zero_point", 1},
                                                       {"log2_hadamard", 4},
                                                       {"folded", 1}};

// The options without a number of their own: each sets one field.
const std::map<std::string, std::pair<std::string, int>> kWords{{"channel", {"group_size_n", 1}},
                                                                {"tensor", {"group_size_n", 0}},
                                                                {"zp", {"zero_point", 1}},
                                                                {"fzp", {"zero_point", 2}},
                                                                {"scale:float16", {"scale_type", 0}},
                                                                {"scale:bfloat16", {"scale_type", 1}},
                                                                {"scale:float32", {"scale_type", 2}},
                                                                {"scale:float8e4m3", {"scale_type", 3}},
                                                                {"scale:float8e8m0", {"scale_type", 4}},
                                                                {"scale2:tensor", {"second_scale", 1}},
                                                                {"scale2:channel", {"second_scale", 2}},
                                                                {"aint8", {"input_type", 1}},
                                                                {"afloat8e4m3", {"input_type", 2}},
                                                                {"afloat8e5m2", {"input_type", 3}},
                                                                {"atoken", {"input_scale", 0}},
                                                                {"atensor", {"input_scale", 1}},
                                                                {"astatic", {"input_scale", 2}},
                                                                {"ag32", {"input_scale", 3}},
                                                                {"ag64", {"input_scale", 4}},
                                                                {"ag128", {"input_scale", 5}},
                                                                {"apow2", {"power_of_two", 1}},
                                                                {"azp", {"input_zero_point", 1}}};

std::string spelled_out(const Names& names, const std::string& word) {
  return names.contains(word) ? names.at(word) : word;
}

std::map<std::string, int> read_fields(const std::string& name) {
  std::map<std::string, int> fields;
  const auto set = [&](const std::string& field, int value) {
    HUMMING_REQUIRE(fields.emplace(field, value).second, "it sets ", field, " twice; give each option once");
  };
  const std::string head = name.substr(0, name.find('-'));
  const std::vector<std::string> parts = split(spelled_out(kPresets, head) + name.substr(head.size()), '-');
  for (const std::string& part : parts) {
    const std::string word = spelled_out(kAliases, part);
    std::smatch match;
    const auto is = [&](const char* pattern) { return std::regex_match(word, match, std::regex(pattern)); };
    const auto number = [&](int index) { return std::stoi(match[index]); };
    if (fields.empty()) {
      const bool known =
          is("u?int([1-8])") || (is("(?:float|fp)([3-8])_?e([1-7])m([0-6])") && number(1) == 1 + number(2) + number(3));
      HUMMING_REQUIRE(known,
                      "names look like int4-g128, int3-g64-zp, float6e3m2-g32, nvfp4, mxfp4 or fp8-block-afp8-ag128");
      set("bits", number(1));
      set("exponent_bits", match.size() > 2 ? number(2) : 0);
    } else if (kWords.contains(word)) {
      set(kWords.at(word).first, kWords.at(word).second);
    } else if (is("(?:g|b([1-9][0-9]{0,8})x)([1-9][0-9]{0,8})")) {
      HUMMING_REQUIRE(number(2) % 16 == 0, "a group's columns must be a multiple of 16, got ", number(2));
      set("group_units", number(2) / 16);
      set("group_size_n", match[1].matched ? number(1) : 1);
    } else {
      HUMMING_REQUIRE(is("h(2|4|8|16|32|64|128|256|512)"), "unknown option '", part,
                      "'; options look like g128, b128x128, tensor, zp, fzp, scale:float32, scale2:channel, afp8, "
                      "aint8, ag128, atensor, astatic, apow2, azp and h128");
      set("log2_hadamard", std::countr_zero(unsigned(number(1))));
    }
  }
  return fields;
}

}  // namespace

Format parse_format(const std::string& name, FloatType dtype) try {
  std::string lowered = name;
  for (char& letter : lowered) letter = std::tolower(uint8_t(letter));
  std::map<std::string, int> fields = read_fields(lowered);
  fields["dtype"] = int(dtype);
  fields.try_emplace("group_size_n", 1);
  fields.try_emplace("scale_type", int(fields["group_units"] ? dtype : FloatType::kFloat32));
  if (FloatType(fields["scale_type"]) == FloatType::kE4m3)
    fields.try_emplace("second_scale", int(SecondScale::kTensor));
  if (fields["bits"] == 1) fields["zero_point"] = int(ZeroPoint::kFloat);

  int64_t code = 0;
  int at = 0;
  for (const auto& [field, width] : kFields) {
    HUMMING_REQUIRE(fields[field] >> width == 0, field, " must be below ", 1 << width, ", got ", fields[field]);
    code |= int64_t{fields[field]} << at;
    at += width;
  }
  Format format = Format::decode(code);
  format.folded = format.bits == 4 && format.exponent_bits == 2 && format.scale_type == FloatType::kE8m0 &&
                  format.group_size == 32 && format.input.type == InputType::kE4m3;
  return format;
} catch (const std::invalid_argument& error) {
  throw std::invalid_argument(concat("format '", name, "': ", error.what()));
}

}  // namespace humming::bench
