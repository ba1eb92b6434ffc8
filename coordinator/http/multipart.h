#pragma once

#include <map>

#include "coordinator/http/http.h"

namespace sfi {

struct FormPart {
  std::string filename;
  std::string_view bytes;  // in the request's body
};

// The parts of a multipart/form-data body (RFC 7578), by name. Throws InputError.
std::map<std::string, FormPart> read_form(const HttpRequest& request);

}  // namespace sfi
