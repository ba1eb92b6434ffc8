// HTTP requests to a Hugging Face Hub.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/web_request.h"
#include "model/hub.h"

namespace sfi {

struct HubFileInfo {
  std::string commit;
  std::string etag;  // names the blob in the cache; for a large file, its SHA-256
  std::optional<int64_t> size;
};

// The Hub answered with a status that asks for another try.
class HubBusy : public Unreachable {
 public:
  HubBusy(const std::string& message, std::optional<std::chrono::seconds> wait)
      : Unreachable(message), wait_(wait) {}

  // How long the Hub asked us to wait.
  std::optional<std::chrono::seconds> wait() const { return wait_; }

 private:
  std::optional<std::chrono::seconds> wait_;
};

// Waits before the next try, or throws `error` if it is time to give up. `num_failures` counts the
// tries in a row that made no progress.
void wait_to_retry(const Unreachable& error, int num_failures);

// Fetches one repository's files. The token is sent only to the endpoint's own scheme, host and
// port, never along a redirect to another.
class HubClient {
 public:
  HubClient(HubSettings settings, std::string repository);

  // Empty if the repository has no such file.
  std::optional<HubFileInfo> find(const std::string& revision, const std::string& file) const;

  // Passes the file's bytes from `offset` on to `on_bytes`, which may throw.
  void download(const std::string& revision, const std::string& file, int64_t offset,
                const std::function<void(std::string_view)>& on_bytes) const;

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  void check_status(const WebRequest& reply, const std::string& file) const;

  HubSettings settings_;
  std::string repository_;
};

}  // namespace sfi
