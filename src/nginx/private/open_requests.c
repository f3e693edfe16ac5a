#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#if (NGX_HTTP_V2)
/* The tree is no deeper than a connection has streams. */
static void
visit_streams(ngx_queue_t *nodes, void (*visit)(ngx_http_request_t *, void *),
              void *data)
{
    for (ngx_queue_t *link = ngx_queue_head(nodes);
         link != ngx_queue_sentinel(nodes); link = ngx_queue_next(link)) {
        ngx_http_v2_node_t *node =
            ngx_queue_data(link, ngx_http_v2_node_t, queue);
        if (node->stream && node->stream->request->pool) {
            visit(node->stream->request, data);
        }
        visit_streams(&node->children, visit, data);
    }
}
#endif

/* Calls `visit` for each client's request in this worker. It must end none. */
void
limit_id_visit_requests(void (*visit)(ngx_http_request_t *, void *), void *data)
{
    for (ngx_uint_t each = 0; each < ngx_cycle->connection_n; each++) {
        ngx_connection_t *c = &ngx_cycle->connections[each];
        if (c->fd == (ngx_socket_t)-1 || c->listening == NULL ||
            c->listening->handler != ngx_http_init_connection ||
            c->listening->connection == c || c->data == NULL) {
            continue;
        }
        /* A new HTTP/3 stream still has the context of its parent's log. */
        ngx_http_log_ctx_t *context = c->log->data;
        if (context == NULL || context->connection != c) {
            continue;
        }
        if (context->request) {
            visit(context->request, data);
            continue;
        }
#if (NGX_HTTP_V2)
        /* While TLS shuts down, the data may still be a freed request. */
        ngx_http_v2_connection_t *h2c = c->data;
        if (c->type == SOCK_STREAM && !c->shared && !c->destroyed &&
            h2c->connection == c) {
            visit_streams(&h2c->dependencies, visit, data);
        }
#endif
    }
}

/* Has the event loop end it, as worker_shutdown_timeout does. */
void
limit_id_request_cut_off(ngx_http_request_t *r)
{
    ngx_connection_t *c = r->connection;

    /* Or a slow client would go on reading megabytes from the kernel. */
    if (r->http_version < NGX_HTTP_VERSION_20 &&
        r->headers_out.status != NGX_HTTP_SWITCHING_PROTOCOLS) {
        struct linger at_once = {.l_onoff = 1, .l_linger = 0};
        (void)setsockopt(c->fd, SOL_SOCKET, SO_LINGER, &at_once,
                         sizeof(at_once));
    }
    if (r->headers_out.status == 0) {
        r->headers_out.status = NGX_HTTP_CLOSE;
    }
    c->close = 1;
    c->error = 1;
    ngx_post_event(c->read, &ngx_posted_events);
#if (NGX_HTTP_V2)
    /* While other streams are open, nginx only queues this one's reset. */
    if (r->stream) {
        ngx_event_t *write = r->stream->connection->connection->write;
        ngx_post_event(write, &ngx_posted_next_events);
    }
#endif
}
