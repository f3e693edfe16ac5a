#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include <stdbool.h>

/*
 * A variable or null, read on a copy of the request's variables. So a map
 * does not keep its value, and its regular expression leaves $1 as it was.
 */
ngx_http_variable_value_t *
limit_id_variable_peek(ngx_http_request_t *r, ngx_uint_t index)
{
    ngx_http_core_main_conf_t *core =
        ngx_http_get_module_main_conf(r, ngx_http_core_module);
    ngx_http_variable_value_t *variables = r->variables;
    ngx_http_variable_value_t *copy =
        ngx_palloc(r->pool, core->variables.nelts * sizeof(*copy));
    if (copy == NULL) {
        return NULL;
    }
    for (ngx_uint_t each = 0; each < core->variables.nelts; each++) {
        copy[each] = variables[each];
    }
    r->variables = copy;
#if (NGX_PCRE)
    int *captures = r->captures;
    u_char *captured = r->captures_data;
    ngx_uint_t count = r->ncaptures;
    bool are_borrowed = r->realloc_captures;
    r->realloc_captures = 1;
#endif
    ngx_http_variable_value_t *value = ngx_http_get_flushed_variable(r, index);
#if (NGX_PCRE)
    r->captures = captures;
    r->captures_data = captured;
    r->ncaptures = count;
    r->realloc_captures = are_borrowed;
#endif
    r->variables = variables;
    return value;
}

/*
 * For a handler: makes the text that nginx has just flushed the value again,
 * and a cacheable one. False if there is none.
 */
bool
limit_id_variable_restore(ngx_http_variable_value_t *value)
{
    if (!value->no_cacheable || value->data == NULL) {
        return false;
    }
    value->valid = 1;
    value->no_cacheable = 0;
    return true;
}
