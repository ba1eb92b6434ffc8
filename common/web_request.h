#pragma once

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/error.h"

namespace sfi {

// A server did not answer, or failed on its side. Trying again may help.
class Unreachable : public InputError {
 public:
  using InputError::InputError;
};

// Percent-encodes a URL's path, leaving its slashes as they are.
std::string percent_encoded(std::string_view path);

// The URL up to its path: the scheme, host and port.
std::string origin_of(const std::string& url);

// One HTTP request, through libcurl.
class WebRequest {
 public:
  // The token goes only to the URL's own scheme, host and port, never along a redirect elsewhere.
  WebRequest(const std::string& url, const std::optional<std::string>& token);
  WebRequest(const WebRequest&) = delete;
  WebRequest& operator=(const WebRequest&) = delete;

  template <typename T>
  void set(CURLoption option, T value) {
    curl_easy_setopt(handle_.get(), option, value);
  }
  void add_header(const std::string& name, const std::string& value);

  // `on_bytes` sees the body of a successful reply only, and may throw. Throws Unreachable.
  void perform(const std::function<void(std::string_view)>& on_bytes = nullptr);

  long status() const;
  // The address that answered, after any redirects that libcurl followed.
  std::string final_url() const;
  std::optional<std::string> header(const char* name) const;
  // The start of the body, if the status was not 2xx.
  const std::string& refusal() const { return refusal_; }
  // The absolute address that a redirect names.
  std::optional<std::string> redirect() const;
  // The wait that a Retry-After header asks for, in seconds or as a date.
  std::optional<std::chrono::seconds> retry_after() const;

 private:
  static size_t receive(char* data, size_t one, size_t size, void* context);

  std::string url_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::function<void(std::string_view)> on_bytes_;
  std::string refusal_;
  std::exception_ptr failure_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace sfi
