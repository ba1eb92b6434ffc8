#pragma once

#include <nlohmann/json.hpp>

#include "coordinator/api/api.h"
#include "coordinator/api/file_parts.h"
#include "coordinator/api/served_model.h"

namespace sfi {

// Parses the bodies of the routes that take a conversation, and turns their files into text.
class BodyReader {
 public:
  using FindUpload = std::function<NamedFile(const std::string& id, const Tenant& tenant)>;

  BodyReader(const RequestLimits& limits, FindUpload find_upload)
      : limits_(limits), find_upload_(std::move(find_upload)) {}

  FileReading reading_for(const Tenant& tenant, std::stop_token stop) const {
    return {limits_.max_convert_seconds,
            [this, tenant](const std::string& id) { return find_upload_(id, tenant); },
            std::move(stop)};
  }

  // Makes a route's handler. The conversation is in the member `key` if that is given.
  std::function<void(const Call&)> handler(std::function<void(const Call&, Json)> answer,
                                           const char* key = nullptr) const {
    return [this, answer = std::move(answer), key](const Call& call) {
      Json parsed = parse_body(call, limits_.json);
      FileParts files(key != nullptr && parsed.contains(key) ? parsed[key] : parsed);
      if (!files.empty()) {
        if (call.moves_to_converting_thread()) return;
        files.replace_with_text(reading_for(call.tenant(), call.stop));
      }
      answer(call, std::move(parsed));
    };
  }

 private:
  const RequestLimits& limits_;
  FindUpload find_upload_;
};

}  // namespace sfi
