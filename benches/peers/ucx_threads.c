/* The work of ../threads.rs on UCX. UCX_TLS chooses the transport, and the one argument the layout:
 *
 *   alone     one thread, with a sending worker and a receiving one
 *   shared    two threads on those two workers
 *   contexts  two threads with two workers each, on a sending UCP context and a receiving one
 *   apart     two threads that share nothing
 */
#include "ucx_check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

enum { WINDOW = 64, LINE = 128 };
static const double SECONDS = 0.2;

struct stream {
	_Alignas(LINE) ucp_worker_h sender;
	ucp_worker_h receiver;
	ucp_ep_h ep;
	ucp_tag_t tag;
	/* On a shared worker the other thread may run the callback, under the worker's lock. */
	atomic_long received;
	uint64_t in[WINDOW];
	double rate;
};

static pthread_barrier_t start;

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static ucp_context_h open_context(bool shared)
{
	ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
				.features = UCP_FEATURE_TAG,
				.mt_workers_shared = shared };
	ucp_context_h context;
	CHECK(ucp_init(&params, NULL, &context));
	return context;
}

static ucp_worker_h open_worker(ucp_context_h context, bool shared)
{
	ucp_worker_params_t params = { .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
				       .thread_mode = shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SERIALIZED };
	ucp_worker_attr_t granted = { .field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE };
	ucp_worker_h worker;
	CHECK(ucp_worker_create(context, &params, &worker));
	CHECK(ucp_worker_query(worker, &granted));
	check(granted.thread_mode >= params.thread_mode ? UCS_OK : UCS_ERR_UNSUPPORTED, "the thread mode");
	return worker;
}

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
	(void)info;
	struct stream *stream = user_data;
	check(status, "a receive");
	ucp_request_free(request);
	long count = atomic_load_explicit(&stream->received, memory_order_relaxed);
	atomic_store_explicit(&stream->received, count + 1, memory_order_release);
}

/* Leaves the request to UCX, which frees it once it is done. */
static void send_one(struct stream *stream)
{
	static const uint64_t out;
	static const ucp_request_param_t plain;
	ucs_status_ptr_t request = ucp_tag_send_nbx(stream->ep, &out, sizeof out, stream->tag, &plain);
	if (UCS_PTR_IS_ERR(request))
		check(UCS_PTR_STATUS(request), "ucp_tag_send_nbx");
	if (request)
		ucp_request_free(request);
}

static void *run(void *argument)
{
	struct stream *stream = argument;
	const ucp_request_param_t receiving = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
		.cb.recv = received,
		.user_data = stream,
	};
	long messages = 0;
	pthread_barrier_wait(&start);
	double began = now();
	while (now() - began < SECONDS) {
		for (int i = 0; i < WINDOW; i++) {
			ucs_status_ptr_t request = ucp_tag_recv_nbx(stream->receiver, &stream->in[i], sizeof *stream->in,
								    stream->tag, UINT64_MAX, &receiving);
			if (UCS_PTR_IS_ERR(request))
				check(UCS_PTR_STATUS(request), "ucp_tag_recv_nbx");
		}
		for (int i = 0; i < WINDOW; i++)
			send_one(stream);
		for (messages += WINDOW; atomic_load_explicit(&stream->received, memory_order_acquire) < messages;) {
			ucp_worker_progress(stream->sender);
			ucp_worker_progress(stream->receiver);
		}
	}
	stream->rate = messages / (now() - began);
	return NULL;
}

int main(int argc, char **argv)
{
	const char *layout = argc == 2 ? argv[1] : "";
	bool shared = !strcmp(layout, "shared"), contexts = !strcmp(layout, "contexts"), apart = !strcmp(layout, "apart");
	check(shared || contexts || apart || !strcmp(layout, "alone") ? UCS_OK : UCS_ERR_INVALID_PARAM, "the layout");
	int count = shared || contexts || apart ? 2 : 1;

	static struct stream streams[2];
	ucp_context_h from = NULL, to = NULL;
	for (int i = 0; i < count; i++) {
		if (i == 0 || apart) {
			from = open_context(contexts);
			to = open_context(contexts);
		}
		streams[i].sender = i && shared ? streams[0].sender : open_worker(from, shared);
		streams[i].receiver = i && shared ? streams[0].receiver : open_worker(to, shared);
		streams[i].tag = i;
		ucp_address_t *address;
		size_t length;
		CHECK(ucp_worker_get_address(streams[i].receiver, &address, &length));
		ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address };
		CHECK(ucp_ep_create(streams[i].sender, &peer, &streams[i].ep));
	}

	pthread_t threads[2];
	pthread_barrier_init(&start, NULL, count);
	for (int i = 0; i < count; i++)
		check(pthread_create(&threads[i], NULL, run, &streams[i]) ? UCS_ERR_NO_RESOURCE : UCS_OK, "a thread");
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	printf("%f\n", streams[0].rate + streams[1].rate);
	return 0;
}
