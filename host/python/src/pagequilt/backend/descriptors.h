// Hands pages' descriptors to other processes.
//
// PyTorch's receiver takes them with pidfd_getfd, which containers and Yama often forbid. So each
// is also given, over a socket, to whoever shows the secret from a tensor's handle.
#pragma once

#include <c10/util/error.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <unordered_map>

#include "library.h"

namespace pagequilt {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

// How many descriptors this process keeps open for the tensors that it has sent.
inline std::atomic<size_t> offered_descriptors{0};

// Raises the soft limit, as far as allowed, so that the program keeps all that it had.
inline void make_room_for_descriptors(size_t more) {
  const size_t count = offered_descriptors + more;
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  static const rlim_t programs = std::max<rlim_t>(limit.rlim_cur, FD_SETSIZE);
  if (limit.rlim_cur >= programs + count) return;
  limit.rlim_cur = std::min(limit.rlim_max, programs + count);
  (void)setrlimit(RLIMIT_NOFILE, &limit);
}

// Where to ask for a handle's descriptors.
struct Ticket {
  uint64_t socket;
  uint64_t secret;
  // Offers are numbered, and this is the handle's newest. A descriptor's number may come round
  // again, but this tells such handles apart, for the receivers that cache them.
  uint64_t newest_offer;
};

namespace wire {

struct Request {
  Ticket ticket;
  int64_t descriptor;
};

// One byte, and room for one descriptor. A refusal has none.
struct Reply {
  Reply() = default;
  Reply(const Reply&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{nullptr, 0, &data, 1, control, sizeof control, 0};
};

template <typename Result>
Result checked(Result result, const char* what) {
  TORCH_CHECK(result >= 0, "pagequilt: cannot ", what, ": ", c10::utils::str_error(errno));
  return result;
}

inline Descriptor open_socket() {
  return Descriptor(checked(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
}

// Binds or connects. The name is abstract, so no file is left behind.
template <typename Call>
int at_name(Call call, const Descriptor& socket, uint64_t name) {
  sockaddr_un address{AF_UNIX, {}};
  const std::string text = "pagequilt-" + std::to_string(name);
  text.copy(address.sun_path + 1, text.size());
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + text.size();
  return call(socket.number(), reinterpret_cast<sockaddr*>(&address), length);
}

inline uint64_t random_number() {
  uint64_t value;
  checked(TEMP_FAILURE_RETRY(getrandom(&value, sizeof value, 0)), "get a random number");
  return value;
}

}  // namespace wire

// The descriptors that this process offers. The first offer starts a thread that answers for them.
class Offers {
 public:
  class Offer {
   public:
    Offer(Descriptor descriptor, uint64_t serial)
        : descriptor(std::move(descriptor)), serial(serial) {
      offered_descriptors++;
    }
    ~Offer() {
      instance().withdraw(descriptor.number());
      offered_descriptors--;
    }

    const Descriptor descriptor;
    const uint64_t serial;
  };

  // Never destroyed, since its thread runs until the process ends.
  static Offers& instance() {
    static Offers* const offers = new Offers;
    return *offers;
  }

  // Call it before opening a descriptor to offer.
  void make_room() const { make_room_for_descriptors(2); }

  std::unique_ptr<Offer> offer(Descriptor opened) {
    // The numbers that `select` can watch are left to the program, if there are others.
    Descriptor high(fcntl(opened.number(), F_DUPFD_CLOEXEC, FD_SETSIZE));
    Descriptor& kept = high.number() >= 0 ? high : opened;
    std::lock_guard lock(mutex_);
    serials_[kept.number()] = ++offered_;
    return std::make_unique<Offer>(std::move(kept), offered_);
  }

  Ticket ticket(uint64_t newest_offer) const { return {name_, secret_, newest_offer}; }

 private:
  Offers() {
    wire::checked(wire::at_name(bind, socket_, name_), "name a socket");
    std::thread([this] { serve(); }).detach();
    static Offers* const self = this;
    pthread_atfork([] { self->mutex_.lock(); }, [] { self->mutex_.unlock(); },
                   [] {
                     self->close_in_child();
                     self->mutex_.unlock();
                   });
  }

  // A forked child has no thread to answer, and would keep receivers waiting once its parent had
  // gone. Its copy of a page's descriptor would keep that page from going back to the device.
  void close_in_child() {
    if (std::exchange(is_closed_, true)) return;
    close(socket_.number());
    for (const auto& [descriptor, serial] : serials_) close(descriptor);
  }

  void withdraw(int descriptor) {
    std::lock_guard lock(mutex_);
    serials_.erase(descriptor);
  }

  void serve() {
    for (;;) {
      wire::Request request;
      sockaddr_un asker;
      socklen_t length = sizeof asker;
      const ssize_t size =
          TEMP_FAILURE_RETRY(recvfrom(socket_.number(), &request, sizeof request, 0,
                                      reinterpret_cast<sockaddr*>(&asker), &length));
      if (size < 0) return;
      if (size == sizeof request && request.ticket.secret == secret_)
        answer(request, asker, length);
    }
  }

  // The lock keeps the descriptor open, and the send never waits.
  void answer(const wire::Request& request, sockaddr_un& asker, socklen_t length) {
    wire::Reply reply;
    reply.message.msg_name = &asker;
    reply.message.msg_namelen = length;
    const int descriptor = static_cast<int>(request.descriptor);
    std::lock_guard lock(mutex_);
    const auto found = serials_.find(descriptor);
    if (found != serials_.end() && found->second <= request.ticket.newest_offer) {
      cmsghdr* header = CMSG_FIRSTHDR(&reply.message);
      header->cmsg_len = CMSG_LEN(sizeof descriptor);
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
    } else {
      reply.message.msg_controllen = 0;
    }
    (void)sendmsg(socket_.number(), &reply.message, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  const uint64_t name_ = wire::random_number();
  const uint64_t secret_ = wire::random_number();
  const Descriptor socket_ = wire::open_socket();
  std::mutex mutex_;
  std::unordered_map<int, uint64_t> serials_;
  uint64_t offered_ = 0;
  bool is_closed_ = false;
};

// Asks another process for the descriptors that have these numbers there.
inline std::vector<Descriptor> fetch_descriptors(const Ticket& ticket,
                                                 const std::vector<int>& numbers) {
  constexpr timeval kPatience{60, 0};
  make_room_for_descriptors(numbers.size() + 1);
  const Descriptor socket = wire::open_socket();
  wire::checked(wire::at_name(bind, socket, wire::random_number()), "name a socket");
  for (int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    wire::checked(setsockopt(socket.number(), SOL_SOCKET, option, &kPatience, sizeof kPatience),
                  "set a socket's time-out");
  }
  const char* reach = "reach the process that sent this tensor, which must still be running";
  wire::checked(wire::at_name(connect, socket, ticket.socket), reach);
  std::vector<Descriptor> fetched;
  for (int number : numbers) {
    const wire::Request request{ticket, number};
    wire::Reply reply;
    wire::checked(TEMP_FAILURE_RETRY(send(socket.number(), &request, sizeof request, MSG_NOSIGNAL)),
                  reach);
    wire::checked(TEMP_FAILURE_RETRY(recvmsg(socket.number(), &reply.message, MSG_CMSG_CLOEXEC)),
                  reach);
    TORCH_CHECK(!(reply.message.msg_flags & MSG_CTRUNC), "pagequilt: this tensor has ",
                numbers.size(), " pages, and no descriptor is left for them. Raise `ulimit -n`");
    const cmsghdr* header = CMSG_FIRSTHDR(&reply.message);
    TORCH_CHECK(header, "pagequilt: the process that sent this tensor has freed it");
    int descriptor;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    fetched.emplace_back(descriptor);
  }
  return fetched;
}

}  // namespace pagequilt
