// The bytes that name a tensor's memory to another process, in the forms that PyTorch reads.
//
//   a plain segment:  version 'c' the driver's handle
//   pages:            version 'e' header descriptors... | ticket mark
//
// PyTorch stops reading at the bar. It takes exactly 64 bytes for a bare handle of the driver's,
// but these lengths are never multiples of four.
#pragma once

#include <optional>
#include <string_view>

#include "descriptors.h"
#include "releases.h"

namespace pagequilt {

struct PageList {
  uint64_t page_size;
  // Their numbers in the sender.
  std::vector<int> descriptors;
  Ticket ticket;
};

namespace handles {

inline constexpr std::string_view kMark = "pagequilt 1.";

struct Header {
  int32_t process;
  uint32_t padding;
  uint64_t page_size;
  uint64_t pages;
  // From version 3.
  int32_t handle_type;
  uint32_t more_padding;
};

inline size_t header_size(char version) {
  return version >= 3 ? sizeof(Header) : offsetof(Header, handle_type);
}

inline void append(std::string& handle, const void* bytes, size_t size) {
  handle.append(static_cast<const char*>(bytes), size);
}

// Every release reads this version, and the form has not changed since.
inline std::string of_segment(const cudaIpcMemHandle_t& segment) {
  std::string handle{2, 'c'};
  append(handle, &segment, sizeof segment);
  return handle;
}

inline std::string of_pages(const PageList& pages) {
  const auto type = static_cast<int32_t>(Expandable_Segments_Handle_Type::POSIX_FD);
  const Header header{getpid(), 0, pages.page_size, pages.descriptors.size(), type, 0};
  std::string handle{release::kHandleVersion, 'e'};
  append(handle, &header, header_size(release::kHandleVersion));
  append(handle, pages.descriptors.data(), pages.descriptors.size() * sizeof(int));
  append(handle, &pages.ticket, sizeof pages.ticket);
  return handle.append(kMark);
}

// Nothing, unless pagequilt wrote the handle for pages, under any release.
inline std::optional<PageList> pages_in(std::string_view handle) {
  const size_t trailer = sizeof(Ticket) + kMark.size();
  if (handle.size() < 2 + trailer || handle[1] != 'e' ||
      handle.substr(handle.size() - kMark.size()) != kMark) {
    return {};
  }
  const std::string_view body = handle.substr(2, handle.size() - 2 - trailer);
  Header header{};
  const size_t listed =
      body.size() - body.copy(reinterpret_cast<char*>(&header), header_size(handle[0]));
  TORCH_CHECK(listed > 0 && listed % sizeof(int) == 0 && listed / sizeof(int) == header.pages,
              "pagequilt: this tensor's handle is damaged");
  PageList pages{header.page_size, std::vector<int>(header.pages), {}};
  std::memcpy(pages.descriptors.data(), body.data() + body.size() - listed, listed);
  std::memcpy(&pages.ticket, body.data() + body.size(), sizeof pages.ticket);
  return pages;
}

}  // namespace handles
}  // namespace pagequilt
