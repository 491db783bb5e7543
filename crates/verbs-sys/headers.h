/* What src/bindings.rs is made from. With rdma-core's headers installed:
 *
 *   bindgen headers.h -o src/bindings.rs --use-core --ctypes-prefix ::core::ffi --size_t-is-usize \
 *       --no-layout-tests --no-doc-comments --no-derive-debug --default-enum-style moduleconsts \
 *       --dynamic-loading Library --allowlist-function "($(paste -sd "|" functions.txt))" \
 *       --allowlist-type 'ibv_(access_flags|send_flags|wc_flags|qp_attr_mask|gid_type|port_attr)' \
 *       --blocklist-type 'pthread_(mutex|cond)_t|__pthread.*|__atomic_wide.*|sockaddr.*|in6?_addr.*' \
 *       --raw-line 'use libc::{pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};'
 *
 * The C library's types come from the libc crate, since their sizes differ between processors.
 */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
