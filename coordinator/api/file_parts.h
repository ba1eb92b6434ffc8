// The files that a request holds, in any protocol.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/json.h"

namespace sfi {

struct NamedFile {
  std::string name, bytes;
};

struct FileReading {
  int64_t max_seconds = 0;  // for all of a request's files together
  // Finds an uploaded file by its id, or throws InputError. It is not set where there is no store.
  std::function<NamedFile(const std::string& id)> find_upload;
  std::stop_token stop;
};

// Finds a body's file parts, and puts text parts in their places. So the dialects read only text,
// and a conversation that is stored needs no second conversion.
class FileParts {
 public:
  // `body` must outlive this object. It may have any shape: the dialect refuses a wrong one later.
  explicit FileParts(Json& body);

  bool empty() const { return parts_.empty(); }
  // Throws as read_document does.
  void replace_with_text(const FileReading& reading);

 private:
  void search(Json& list, const std::string& path);

  std::vector<std::pair<Json*, std::string>> parts_;  // each with its path
};

// Does both steps to the body of a batch's line.
void read_files_of_line(Json& line, const FileReading& reading);

}  // namespace sfi
