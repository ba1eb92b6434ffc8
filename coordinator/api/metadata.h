#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "common/utf8.h"

namespace sfi {

inline constexpr int64_t kMostMetadataChars = 512;  // in a value

// Refuses `metadata` past OpenAI's limits.
inline void check_metadata(const JsonField& metadata) {
  constexpr int64_t kMostPairs = 16, kMostKeyChars = 64;
  const auto fits = [&](const std::string& key) {
    return count_chars(key) <= kMostKeyChars &&
           count_chars(metadata.at(key).string()) <= kMostMetadataChars;
  };
  if (std::ssize(metadata.raw()) <= kMostPairs && std::ranges::all_of(metadata.keys(), fits))
    return;
  metadata.reject(fmt::format("may hold {} strings of {} characters, under keys of {}", kMostPairs,
                              kMostMetadataChars, kMostKeyChars));
}

}  // namespace sfi
