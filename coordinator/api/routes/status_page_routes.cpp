#include "common/utf8.h"
#include "coordinator/api/routes/embedded.h"
#include "coordinator/api/routes/routes.h"

namespace sfi {
namespace {

// The page may load nothing from other origins, run no inline code, and turn no string into markup.
constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

const char* media_type(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

HttpResponse static_file(const std::string& name) {
  const std::optional<std::string_view> text = embedded_file("status_page/" + name);
  if (!text) {
    throw InputError(fmt::format("the status page has no file '{}': reload it", excerpt(name)), "",
                     "file_not_found");
  }
  return {200,
          {{"Content-Type", media_type(name)},
           {"Content-Security-Policy", kContentPolicy},
           {"X-Content-Type-Options", "nosniff"},
           {"Cache-Control", "no-cache"}},
          std::string(*text)};
}

}  // namespace

std::vector<ApiRoute> status_page_routes() {
  return {
      {"GET", "/", [](const Call& call) { call.reply->send(static_file("index.html")); },
       Key::not_needed},
      {"GET", "/static/{id}", [](const Call& call) { call.reply->send(static_file(call.id)); },
       Key::not_needed},
  };
}

}  // namespace sfi
