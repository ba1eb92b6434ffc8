#include "common/web_request.h"

#include <cctype>

#include "common/machine.h"

namespace sfi {
namespace {

constexpr long kConnectSeconds = 15;
constexpr long kSilentSeconds = 300;  // a mirror may fetch a whole file before it answers
constexpr size_t kMaxRefusalBytes = 65536;

}  // namespace

WebRequest::WebRequest(const std::string& url, const std::optional<std::string>& token)
    : url_(url) {
  if (!handle_) throw std::bad_alloc();
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_USERAGENT, "sfi");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
  set(CURLOPT_ERRORBUFFER, error_.data());
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
    if (const auto bundle = environment_variable(name)) set(CURLOPT_CAINFO, bundle->c_str());
  }
  if (token) {  // libcurl withholds credentials from any other origin
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token->c_str());
  }
}

void WebRequest::add_header(const std::string& name, const std::string& value) {
  if (value.find_first_of("\r\n") != std::string::npos) refuse("{} must be on one line", name);
  headers_.reset(curl_slist_append(headers_.release(), (name + ": " + value).c_str()));
  set(CURLOPT_HTTPHEADER, headers_.get());
}

void WebRequest::perform(const std::function<void(std::string_view)>& on_bytes) {
  on_bytes_ = on_bytes;
  set(CURLOPT_WRITEDATA, this);
  set(CURLOPT_WRITEFUNCTION, &WebRequest::receive);
  const CURLcode code = curl_easy_perform(handle_.get());
  if (failure_) std::rethrow_exception(failure_);
  if (code != CURLE_OK) {
    throw Unreachable(fmt::format("cannot fetch {}: {}", url_,
                                  error_[0] != 0 ? error_.data() : curl_easy_strerror(code)));
  }
}

long WebRequest::status() const {
  long code = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &code);
  return code;
}

std::string WebRequest::final_url() const {
  const char* url = nullptr;
  curl_easy_getinfo(handle_.get(), CURLINFO_EFFECTIVE_URL, &url);
  return url == nullptr ? url_ : url;
}

std::optional<std::string> WebRequest::header(const char* name) const {
  curl_header* found = nullptr;
  if (curl_easy_header(handle_.get(), name, 0, CURLH_HEADER, -1, &found) != CURLHE_OK)
    return std::nullopt;
  return found->value;
}

std::optional<std::string> WebRequest::redirect() const {
  const char* target = nullptr;
  curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &target);
  if (target == nullptr) return std::nullopt;
  return target;
}

std::optional<std::chrono::seconds> WebRequest::retry_after() const {
  curl_off_t seconds = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &seconds);
  // libcurl gives 0 for a header that is absent or malformed, too.
  if (seconds <= 0 && header("Retry-After") != "0") return std::nullopt;
  return std::chrono::seconds(seconds);
}

size_t WebRequest::receive(char* data, size_t /*one*/, size_t size, void* context) {
  auto& request = *static_cast<WebRequest*>(context);
  try {
    if (request.status() / 100 != 2) {
      if (request.refusal_.size() < kMaxRefusalBytes) request.refusal_.append(data, size);
    } else if (request.on_bytes_) {
      request.on_bytes_({data, size});
    }
    return size;
  } catch (...) {  // exceptions must not cross libcurl
    request.failure_ = std::current_exception();
    return 0;
  }
}

std::string origin_of(const std::string& url) {
  return url.substr(0, url.find('/', url.find("//") + 2));
}

std::string percent_encoded(std::string_view path) {
  std::string escaped;
  for (const unsigned char c : path) {
    const bool plain = std::isalnum(c) != 0 || c == '/' || c == '.' || c == '-' || c == '_';
    escaped += plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return escaped;
}

}  // namespace sfi
