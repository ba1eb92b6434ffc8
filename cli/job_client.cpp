#include "cli/job_client.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "common/clock.h"
#include "common/log.h"
#include "common/web_request.h"

namespace sfi {
namespace {

constexpr int kSubmitTries = 3;
constexpr JsonLimits kReplyLimits{.max_values = INT64_MAX};

// Cuts a stream of server-sent events into its events.
class EventReader {
 public:
  using OnEvent = std::function<void(const std::string& event, const std::string& data)>;

  // Of the last whole event that had one.
  const std::string& last_id() const { return last_id_; }
  void drop_partial_event() { pending_.clear(); }

  void push(std::string_view bytes, const OnEvent& on_event) {
    size_t searched = pending_.empty() ? 0 : pending_.size() - 1;
    pending_ += bytes;
    for (size_t end = 0; (end = pending_.find("\n\n", searched)) != std::string::npos;
         searched = 0) {
      const std::string block = "\n" + pending_.substr(0, end + 1);
      pending_.erase(0, end + 2);
      if (const std::string id = field(block, "id"); !id.empty()) last_id_ = id;
      if (const std::string event = field(block, "event"); !event.empty())
        on_event(event, field(block, "data"));
    }
  }

 private:
  static std::string field(const std::string& block, const std::string& name) {
    const size_t label = block.find("\n" + name + ": ");
    if (label == std::string::npos) return {};
    const size_t start = label + name.size() + 3;
    return block.substr(start, block.find('\n', start) - start);
  }

  std::string pending_;
  std::string last_id_;
};

[[noreturn]] void throw_refusal(const std::string& url, long status, const std::string& body) {
  const Json parsed = Json::parse(body, nullptr, false);
  const bool is_ours = parsed.contains("/error/message"_json_pointer);
  const std::string message =
      is_ours ? JsonField(parsed["error"], url).at("message").string()
              : fmt::format("{} answered {}: check that --url names an sfi server", url, status);
  if (status >= 502 && status <= 504) throw Unreachable(message);
  if (status == 413) throw InputError(message, "", "too_large");
  if (status == 401)
    refuse("the server wants another API key: give it with --api-key-file or SFI_API_KEY");
  throw InputError(message, "",
                   is_ours ? JsonField(parsed["error"], url).string_or("code", "") : "");
}

}  // namespace

JobClient::JobClient(const ServerAddress& address) : url_(address.url) {
  if (url_.find("://") == std::string::npos) url_ = "http://" + url_;
  while (url_.ends_with('/')) url_.pop_back();
  if (url_.ends_with("/v1")) url_.resize(url_.size() - 3);  // as OpenAI's clients want it
  if (std::string key = address.key.read_for_client(); !key.empty()) key_ = std::move(key);
}

std::string JobClient::path_of(const std::string& job_id) {
  return "/v1/jobs/" + percent_encoded(job_id);
}

void JobClient::perform(const std::string& path, const std::function<void(WebRequest&)>& prepare,
                        const std::function<void(std::string_view)>& on_bytes) const {
  WebRequest request(url_ + path, key_);
  request.set(CURLOPT_PATH_AS_IS, 1L);
  if (url_.starts_with("http://127.0.0.1:") || url_.starts_with("http://localhost:"))
    request.set(CURLOPT_PROXY, "");
  prepare(request);
  try {
    request.perform(on_bytes);
  } catch (const Unreachable& error) {
    throw Unreachable(
        fmt::format("{}. Start `sfi serve`, or name the server with --url", error.what()));
  }
  if (request.status() / 100 != 2) throw_refusal(url_, request.status(), request.refusal());
}

Json JobClient::fetch_json(const std::string& path,
                           const std::function<void(WebRequest&)>& prepare) const {
  std::string text;
  perform(path, prepare, [&](std::string_view bytes) { text += bytes; });
  return parse_json(text, "the reply from " + url_, kReplyLimits);
}

Json JobClient::call(const char* method, const std::string& path) const {
  return fetch_json(path, [&](WebRequest& request) { request.set(CURLOPT_CUSTOMREQUEST, method); });
}

Json JobClient::post(const std::string& path, const std::string& body,
                     const std::string& idempotency_key) const {
  for (int tries = 1;; ++tries) {
    try {
      return fetch_json(path, [&](WebRequest& request) {
        request.add_header("Content-Type", "application/json");
        if (!idempotency_key.empty()) request.add_header("Idempotency-Key", idempotency_key);
        request.set(CURLOPT_POSTFIELDS, body.data());
        request.set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
      });
    } catch (const Unreachable&) {
      if (tries == kSubmitTries) throw;
      std::this_thread::sleep_for(Seconds(0.5 * tries));
    }
  }
}

Json JobClient::follow(
    const std::string& job_id,
    const std::function<void(const std::string&, const JsonField&)>& on_event) const {
  EventReader reader;
  Json ended;
  bool is_connected = true;
  const auto take = [&](const std::string& event, const std::string& text) {
    is_connected = true;
    Json data = parse_json(text, "an event from " + url_, kReplyLimits);
    if (event == "done") {
      ended = std::move(data);
    } else if (event != "error") {  // the next connection meets that as a refusal, if it lasts
      on_event(event, {data, url_});
    }
  };
  const auto resume = [&](WebRequest& request) {
    if (!reader.last_id().empty()) request.add_header("Last-Event-ID", reader.last_id());
  };
  while (true) {
    try {
      reader.drop_partial_event();
      perform(path_of(job_id) + "/events", resume,
              [&](std::string_view bytes) { reader.push(bytes, take); });
    } catch (const Unreachable&) {
      if (ended.is_null() && std::exchange(is_connected, false))
        log_warning("lost the server: waiting for it to come back");
    }
    if (!ended.is_null()) return ended;
    std::this_thread::sleep_for(Seconds(0.5));
  }
}

}  // namespace sfi
