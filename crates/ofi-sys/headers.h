/* What src/bindings.rs is made from. With libfabric's include folder in $INCLUDE:
 *
 *   bindgen headers.h -o src/bindings.rs --use-core --ctypes-prefix ::core::ffi --size_t-is-usize \
 *       --no-layout-tests --no-doc-comments --no-prepend-enum-name --with-derive-default --no-derive-debug \
 *       --allowlist-type 'fi_(provider|info|cq_.*entry|eq_.*entry|context2)' -- -I "$INCLUDE"
 */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
