#pragma once

#include <functional>
#include <string>

#include "cli/api_key.h"
#include "common/json.h"

namespace sfi {

class WebRequest;

struct ServerAddress {
  std::string url = "http://127.0.0.1:8000";
  ApiKey key;
};

// A server's job routes, from outside. A refusal is an InputError with the server's message and
// code, and a server that is away is Unreachable.
class JobClient {
 public:
  explicit JobClient(const ServerAddress& address);

  const std::string& url() const { return url_; }
  static std::string path_of(const std::string& job_id);

  Json call(const char* method, const std::string& path) const;
  // Tries again, under one idempotency key, if the answer is lost.
  Json post(const std::string& path, const std::string& body,
            const std::string& idempotency_key = {}) const;
  // Passes on the job's events until it ends, through any restarts of the server. Returns the job.
  Json follow(
      const std::string& job_id,
      const std::function<void(const std::string& event, const JsonField& data)>& on_event) const;

 private:
  void perform(const std::string& path, const std::function<void(WebRequest&)>& prepare,
               const std::function<void(std::string_view)>& on_bytes) const;
  Json fetch_json(const std::string& path, const std::function<void(WebRequest&)>& prepare) const;

  std::string url_;
  std::optional<std::string> key_;
};

}  // namespace sfi
