from prometheus_client.parser import text_string_to_metric_families

from support.site import eventually


def scrape(server, key):
    response = server.get("/_gapless/metrics", key, headers={"Connection": "close"})
    assert response.status_code == 200, response.text
    samples = (sample for family in text_string_to_metric_families(response.text) for sample in family.samples)
    return {(sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value for sample in samples}


def test_metrics_describe_tables_keys_and_requests(shop):
    name = 'a "key"\\\nwith{a}=name'
    shop.read("/orders", shop.key(name, raw=True), updated_after=0)
    shop.get("/orders/404", shop.acme)
    shop.get("/orders/405", shop.acme)
    shop.get("/wp-login.php", None)
    shop.read("/orders", shop.acme, updated_after=0, wait=1)

    metrics = scrape(shop, shop.raw)

    assert all(series[0].startswith("gapless_") for series in metrics)
    expected = {
        ("gapless_ok",): 1,
        ("gapless_table_rows", "orders"): 3,
        ("gapless_table_changes_total", "orders"): 3,
        ("gapless_table_backlog", "orders"): 0,
        ("gapless_key_lag_seconds", name, "orders"): 0,
        ("gapless_key_rate_used", "acme"): 3,
        ("gapless_requests_total", "/orders", "200"): 2,
        ("gapless_requests_total", "/orders/", "404"): 2,
        ("gapless_requests_total", "unknown", "404"): 1,
        ("gapless_request_duration_seconds_count", "/orders"): 1,
    }
    assert {series: metrics.get(series) for series in expected} == expected


def test_only_a_raw_key_sees_the_metrics_or_the_consoles_data(sqlite_shop):
    def answers(path):
        return [sqlite_shop.get(path, key).status_code for key in (None, "gl_x", sqlite_shop.acme)]

    assert (answers("/_gapless/metrics"), answers("/_gapless/status")) == ([401, 403, 403], [401, 401, 403])


def test_requests_are_summed_over_workers_and_outlive_them(sqlite_site):
    site, series, seen = sqlite_site, ("gapless_requests_total", "/v1/catalog", "200"), [0]
    site.source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    key = site.configure("[tables.birds]").key("--type", "raw")

    def reaches(total):
        seen.append(scrape(site, key).get(series, 0))
        assert seen[-1] == total

    for total in (40, 80):
        site.start("--workers", 2)
        for _ in range(40):
            site.get("/v1/catalog", key, headers={"Connection": "close"})
        eventually(lambda total=total: reaches(total))
        site.kill()

    assert seen == sorted(seen)
