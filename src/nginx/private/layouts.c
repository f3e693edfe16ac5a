/*
 * Structures that no header of nginx declares, as this folder reads
 * them. This is compiled but never linked. A package of headers alone has no
 * such files, and then nothing is checked.
 */

#include <ngx_config.h>

#define CHECK(type, field, offset)                                             \
    _Static_assert(offsetof(type, field) == (offset),                          \
                   "Rust and nginx disagree about " #type "." #field)

#if __has_include(<ngx_http_auth_request_module.c>)
#include <ngx_http_auth_request_module.c>
CHECK(ngx_http_auth_request_conf_t, uri, 0);
CHECK(ngx_http_auth_request_conf_t, vars, sizeof(ngx_str_t));
CHECK(ngx_http_auth_request_variable_t, index, 0);
#endif

#if (NGX_PCRE) && __has_include(<ngx_http_rewrite_module.c>)
#include <ngx_http_rewrite_module.c>
CHECK(ngx_http_rewrite_loc_conf_t, codes, 0);
#endif

#if __has_include(<ngx_http_headers_filter_module.c>)
#include <ngx_http_headers_filter_module.c>
CHECK(ngx_http_headers_conf_t, headers, 3 * sizeof(void *));
CHECK(ngx_http_header_val_t, value, 0);
CHECK(ngx_http_header_val_t, key, sizeof(ngx_http_complex_value_t));
CHECK(ngx_http_header_val_t, always,
      sizeof(ngx_http_complex_value_t) + 4 * sizeof(void *));
#endif
