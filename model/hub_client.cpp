#include "model/hub_client.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <thread>

#include "common/log.h"

namespace sfi {
namespace {

constexpr long kMaxRedirects = 10;
constexpr int kMaxBusyRetries = 5;
constexpr int kMaxConnectionRetries = 2;
constexpr double kMaxBackoffSeconds = 8;
constexpr std::chrono::seconds kMaxAskedWait{600};  // the Hub counts requests over five minutes

// The commit and the ETag become file names, so only letters, digits and hyphens are allowed.
std::string checked_name(std::string value, const char* header, const std::string& url) {
  if (value.starts_with("W/")) value.erase(0, 2);
  std::erase(value, '"');
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-'; };
  if (value.empty() || value.size() > 128 || !std::ranges::all_of(value, is_plain)) {
    refuse("{} sent no usable {} header: check that HF_ENDPOINT names a Hugging Face Hub", url,
           header);
  }
  return value;
}

// A large file redirects to storage, and the X-Linked headers describe what is there.
HubFileInfo read_info(const WebRequest& reply, const std::string& url) {
  const auto etag = reply.header("X-Linked-Etag").value_or(reply.header("ETag").value_or(""));
  HubFileInfo info{checked_name(reply.header("X-Repo-Commit").value_or(""), "X-Repo-Commit", url),
                   checked_name(etag, "ETag", url)};
  std::optional<std::string> size = reply.header("X-Linked-Size");
  if (!size && reply.status() == 200) size = reply.header("Content-Length");
  if (int64_t bytes = 0;
      size && std::from_chars(size->data(), size->data() + size->size(), bytes).ec == std::errc()) {
    info.size = bytes;
  }
  return info;
}

// The Hub's own rate limiter sends `RateLimit: "api";r=0;t=55`: no requests remain for 55 seconds.
std::optional<std::chrono::seconds> asked_wait(const WebRequest& reply) {
  constexpr std::string_view kExhausted = ";r=0;t=";
  std::string limit = reply.header("RateLimit").value_or("");
  std::erase(limit, ' ');
  const size_t found = limit.find(kExhausted);
  if (reply.status() == 429 && found != std::string::npos) {
    limit.erase(0, found + kExhausted.size());
    uint32_t seconds = 0;
    if (std::from_chars(limit.data(), limit.data() + limit.size(), seconds).ec == std::errc())
      return std::chrono::seconds(int64_t{seconds} + 1);  // it was rounded down
  }
  return reply.retry_after();
}

}  // namespace

void wait_to_retry(const Unreachable& error, int num_failures) {
  double seconds = 0.5 * num_failures;
  if (const auto* busy = dynamic_cast<const HubBusy*>(&error)) {
    const std::optional<std::chrono::seconds> asked = busy->wait();
    if (asked && *asked > kMaxAskedWait) {
      throw Unreachable(fmt::format("{}, and asks for a wait of {} s before the next try",
                                    error.what(), asked->count()));
    }
    if (num_failures > kMaxBusyRetries) throw Unreachable(error);
    seconds = asked ? static_cast<double>(asked->count())
                    : std::min(std::ldexp(0.5, num_failures), kMaxBackoffSeconds);
  } else if (num_failures > kMaxConnectionRetries) {
    throw Unreachable(error);
  }
  log_info("{}; trying again in {} s", error.what(), seconds);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

HubClient::HubClient(HubSettings settings, std::string repository)
    : settings_(std::move(settings)), repository_(std::move(repository)) {
  while (settings_.endpoint.ends_with('/')) settings_.endpoint.pop_back();
}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, revision,
                     percent_encoded(file));
}

void HubClient::check_status(const WebRequest& reply, const std::string& file) const {
  const long status = reply.status();
  if (status < 400) return;
  const std::string origin = origin_of(reply.final_url());
  const std::string what =
      fmt::format("{} answered {} for {} of {}", origin, status, file, repository_);
  if (status >= 500 || status == 408 || status == 429) throw HubBusy(what, asked_wait(reply));
  std::string hint;
  if (settings_.withholds_token) {
    hint = ", and none is sent until you unset HF_HUB_DISABLE_IMPLICIT_TOKEN";
  } else if (settings_.token && origin != origin_of(settings_.endpoint)) {
    hint = fmt::format(
        ". {} redirected there, and the token is sent only to the host that HF_ENDPOINT names",
        settings_.endpoint);
  }
  refuse(
      "{}: check the model's name, or pass a folder; a private or gated model needs an HF_TOKEN "
      "with access to it{}",
      what, hint);
}

std::optional<HubFileInfo> HubClient::find(const std::string& revision,
                                           const std::string& file) const {
  std::string url = url_of(revision, file);
  for (long hop = 0; hop < kMaxRedirects; ++hop) {
    WebRequest request(
        url, origin_of(url) == origin_of(settings_.endpoint) ? settings_.token : std::nullopt);
    request.set(CURLOPT_NOBODY, 1L);
    request.perform();
    if (request.status() == 404) return std::nullopt;
    check_status(request, file);
    std::optional<std::string> next = request.redirect();
    // A redirect to storage describes the file itself.
    if (!next || request.header("X-Linked-Size") ||
        (origin_of(*next) != origin_of(url) && request.header("X-Repo-Commit"))) {
      return read_info(request, url);
    }
    url = *std::move(next);  // a renamed repository, the cache of small files, or a mirror's source
  }
  refuse("{} redirects without end: check HF_ENDPOINT", url_of(revision, file));
}

void HubClient::download(const std::string& revision, const std::string& file, int64_t offset,
                         const std::function<void(std::string_view)>& on_bytes) const {
  WebRequest request(url_of(revision, file), settings_.token);
  request.set(CURLOPT_FOLLOWLOCATION, 1L);
  request.set(CURLOPT_MAXREDIRS, kMaxRedirects);
  if (offset > 0) request.set(CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  auto unwanted = static_cast<size_t>(offset);  // a server that ignores the range sends it all
  request.perform([&](std::string_view bytes) {
    const size_t skipped = request.status() == 206 ? 0 : std::min(unwanted, bytes.size());
    unwanted -= skipped;
    on_bytes(bytes.substr(skipped));
  });
  check_status(request, file);
}

}  // namespace sfi
