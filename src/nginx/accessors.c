/*
 * nginx's bit-fields and macros, for Rust. bindgen places some bit-fields
 * where the C compiler does not, so Rust never reads one itself.
 * build.rs declares each limit_id_NAME here as c::NAME.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include <ngx_channel.h>
#include <stdbool.h>

#define GET(type, name, value, field)                                          \
    value limit_id_##name##_##field(const type *it) { return it->field; }

#define SET(type, name, value, field)                                          \
    void limit_id_##name##_set_##field(type *it, value to) { it->field = to; }

GET(ngx_http_request_t, request, bool, aio)
GET(ngx_http_request_t, request, unsigned, buffered)
GET(ngx_http_request_t, request, unsigned, count)
GET(ngx_http_request_t, request, bool, discard_body)
GET(ngx_http_request_t, request, bool, header_only)
GET(ngx_http_request_t, request, bool, post_action)
GET(ngx_http_request_t, request, bool, request_body_no_buffering)
GET(ngx_http_request_t, request, unsigned, uri_changes)
GET(ngx_http_request_t, request, bool, header_sent)
SET(ngx_http_request_t, request, bool, header_sent)
SET(ngx_http_request_t, request, bool, allow_ranges)
SET(ngx_http_request_t, request, unsigned, count)
SET(ngx_http_request_t, request, bool, disable_not_modified)
SET(ngx_http_request_t, request, bool, error_page)
SET(ngx_http_request_t, request, bool, expect_trailers)
SET(ngx_http_request_t, request, bool, filter_need_in_memory)
SET(ngx_http_request_t, request, bool, filter_need_temporary)
SET(ngx_http_request_t, request, bool, header_only)
SET(ngx_http_request_t, request, bool, keepalive)
SET(ngx_http_request_t, request, bool, lingering_close)
SET(ngx_http_request_t, request, bool, preserve_body)

GET(ngx_http_headers_in_t, headers, bool, chunked)

GET(ngx_http_variable_value_t, variable, bool, not_found)

GET(ngx_buf_t, buffer, bool, flush)
GET(ngx_buf_t, buffer, bool, last_buf)
SET(ngx_buf_t, buffer, bool, flush)
SET(ngx_buf_t, buffer, bool, in_file)
SET(ngx_buf_t, buffer, bool, last_buf)
SET(ngx_buf_t, buffer, bool, memory)
SET(ngx_buf_t, buffer, bool, recycled)
SET(ngx_buf_t, buffer, bool, temporary)

GET(ngx_event_t, event, bool, delayed)
GET(ngx_event_t, event, bool, error)
GET(ngx_event_t, event, bool, ready)
GET(ngx_event_t, event, bool, timedout)
GET(ngx_event_t, event, bool, timer_set)
SET(ngx_event_t, event, bool, active)
SET(ngx_event_t, event, bool, cancelable)
SET(ngx_event_t, event, bool, delayed)
SET(ngx_event_t, event, bool, error)
SET(ngx_event_t, event, bool, ready)
SET(ngx_event_t, event, bool, timedout)

GET(ngx_connection_t, connection, unsigned, buffered)
GET(ngx_connection_t, connection, bool, close)
GET(ngx_connection_t, connection, bool, error)
GET(ngx_connection_t, connection, bool, timedout)
SET(ngx_connection_t, connection, unsigned, buffered)
SET(ngx_connection_t, connection, bool, close)
SET(ngx_connection_t, connection, bool, error)

GET(ngx_http_upstream_t, upstream, bool, buffering)
GET(ngx_http_upstream_t, upstream, bool, header_sent)
SET(ngx_http_upstream_t, upstream, bool, keepalive)

GET(ngx_http_upstream_conf_t, upstream_conf, bool, pass_trailers)
GET(ngx_http_upstream_conf_t, upstream_conf, bool, preserve_output)

GET(ngx_event_pipe_t, pipe, bool, upstream_done)
GET(ngx_event_pipe_t, pipe, bool, upstream_eof)

GET(ngx_http_core_loc_conf_t, location, bool, noname)
SET(ngx_http_core_loc_conf_t, location, bool, auto_redirect)

bool
limit_id_request_has_error_flag(const ngx_http_request_t *r)
{
    return r->error_page || r->post_action;
}

bool
limit_id_request_is_cached(const ngx_http_request_t *r)
{
#if (NGX_HTTP_CACHE)
    return r->cached;
#else
    return false;
#endif
}

/* Whether an HTTP/2 stream is known to have no frame in its connection's queue.
 */
bool
limit_id_request_has_sent_frames(const ngx_http_request_t *r)
{
#if (NGX_HTTP_V2)
    return r->stream && r->stream->queued == 0;
#else
    return false;
#endif
}

bool
limit_id_buffer_is_in_memory(const ngx_buf_t *buffer)
{
    return ngx_buf_in_memory(buffer);
}

void
limit_id_buffer_end_response(ngx_buf_t *buffer)
{
    buffer->last_buf = 1;
    buffer->last_in_chain = 1;
}

bool
limit_id_location_is_prefix(const ngx_http_core_loc_conf_t *location)
{
#if (NGX_PCRE)
    if (location->regex) {
        return false;
    }
#endif
    return !location->exact_match;
}

/* The text of a variable's value, which may be null. */
ngx_str_t
limit_id_variable_text(const ngx_http_variable_value_t *value)
{
    if (value == NULL || value->not_found) {
        return (ngx_str_t){0, NULL};
    }
    return (ngx_str_t){value->len, value->data};
}

ngx_str_t
limit_id_request_variable(ngx_http_request_t *r, ngx_uint_t index)
{
    ngx_http_variable_value_t *value =
        r->variables[index].no_cacheable
            ? ngx_http_get_flushed_variable(r, index)
            : ngx_http_get_indexed_variable(r, index);

    return limit_id_variable_text(value);
}

void
limit_id_variable_make_volatile(ngx_http_variable_value_t *value)
{
    value->no_cacheable = 1;
}

void
limit_id_variable_set(ngx_http_variable_value_t *value, bool is_found,
                      ngx_str_t text)
{
    *value = (ngx_http_variable_value_t){
        .len = ngx_min(text.len, (1 << 28) - 1),
        .valid = is_found,
        .no_cacheable = 1,
        .not_found = !is_found,
        .data = text.data,
    };
}

/* The instruction that ends each `rewrite`, or null. */
ngx_http_script_code_pt
limit_id_end_of_rewrite(void)
{
#if (NGX_PCRE)
    return ngx_http_script_regex_end_code;
#else
    return NULL;
#endif
}

/* The head of the chain that a 103 passes through, or null. */
ngx_http_output_header_filter_pt *
limit_id_top_early_hints_filter(void)
{
#if (nginx_version >= 1029000)
    return &ngx_http_top_early_hints_filter;
#else
    return NULL;
#endif
}

void
limit_id_add_timer(ngx_event_t *event, ngx_msec_t milliseconds)
{
    ngx_add_timer(event, milliseconds);
}

void
limit_id_cancel_timer(ngx_event_t *event)
{
    if (event->timer_set) {
        ngx_del_timer(event);
    }
}

void
limit_id_post_event(ngx_event_t *event, ngx_queue_t *queue)
{
    ngx_post_event(event, queue);
}

/* Such a connection does not hold up a worker's exit. */
ngx_int_t
limit_id_watch_descriptor(ngx_fd_t descriptor, ngx_event_handler_pt on_read)
{
    return ngx_add_channel_event((ngx_cycle_t *)ngx_cycle, descriptor,
                                 NGX_READ_EVENT, on_read);
}
