package peers;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Executors;
import java.util.concurrent.Phaser;
import org.apache.camel.Exchange;
import org.apache.camel.ProducerTemplate;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.http.HttpEndpoint;
import org.apache.camel.component.sql.SqlComponent;
import org.apache.camel.impl.DefaultCamelContext;

/** Apache Camel, from its sql component to its http component and back. */
final class CamelPeer extends RouteBuilder implements Peer {
    private static final String READ = "sql:SELECT id, CAST(row_to_json(r) AS text) AS payload FROM send_request r"
            + " WHERE id > :#after ORDER BY id LIMIT " + PAGE_SIZE;
    // One statement is atomic without a transaction manager, and faster than a JDBC batch.
    private static final String SETTLE = "sql:WITH deleted AS (DELETE FROM send_request WHERE id = ANY(:#ids))"
            + " INSERT INTO result (source_key, status, response, payload)"
            + " SELECT * FROM unnest(CAST(:#ids AS bigint[]), CAST(:#statuses AS text[]),"
            + " CAST(:#responses AS text[]), CAST(:#payloads AS text[]))";

    /** Its parties are {@link #drain} and each page that is not yet settled. */
    private final Phaser unsettled = new Phaser(1);
    private ProducerTemplate producer;

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> Peer.fail(error));
        var context = new DefaultCamelContext();
        context.setStreamCaching(false);
        context.getComponent("sql", SqlComponent.class).setDataSource(Peer.database());
        var peer = new CamelPeer();
        context.addRoutes(peer);
        context.start();
        peer.producer = context.createProducerTemplate();
        peer.serve();
    }

    @Override
    public void configure() throws Exception {
        var gateway = endpoint(GATEWAY.toString(), HttpEndpoint.class);
        gateway.setHttpClient(Peer.httpClient());
        gateway.setThrowExceptionOnFailure(false);
        gateway.setSkipResponseHeaders(true);
        gateway.setCopyHeaders(false);

        onException(Exception.class)
                .process(exchange -> Peer.fail(exchange.getProperty(Exchange.EXCEPTION_CAUGHT, Throwable.class)));

        // Two pages share the senders, so that one is being sent while the other is settled.
        from("seda:pages?size=1&concurrentConsumers=2")
                .setProperty("results", ConcurrentLinkedQueue::new)
                .split(body()).streaming().executorService(Executors.newFixedThreadPool(CONCURRENCY))
                    .process(CamelPeer::request)
                    .to(gateway)
                    .process(CamelPeer::collect)
                .end()
                .process(CamelPeer::columns)
                .to(SETTLE)
                .process(exchange -> unsettled.arriveAndDeregister());
    }

    @Override
    public void drain() {
        for (var page = read(Long.MIN_VALUE); !page.isEmpty(); page = read(page.get(page.size() - 1).id())) {
            unsettled.register();
            producer.sendBody("seda:pages?size=1&blockWhenFull=true", page);
        }
        unsettled.arriveAndAwaitAdvance();
    }

    private List<Row> read(long after) {
        var page = new ArrayList<Row>(PAGE_SIZE);
        for (Object found : producer.requestBody(READ, Map.of("after", after), List.class)) {
            var columns = (Map<?, ?>) found;
            page.add(new Row((Long) columns.get("id"), (String) columns.get("payload")));
        }
        return page;
    }

    private static void request(Exchange exchange) {
        var message = exchange.getMessage();
        var row = message.getBody(Row.class);
        exchange.setProperty("row", row);
        message.setHeader(Exchange.HTTP_METHOD, "POST");
        message.setHeader(Exchange.CONTENT_TYPE, "application/json");
        message.setHeader("Idempotency-Key", Long.toString(row.id()));
        message.setBody(row.payload().getBytes(StandardCharsets.UTF_8));
    }

    private static void collect(Exchange exchange) {
        var reply = exchange.getMessage();
        int code = reply.getHeader(Exchange.HTTP_RESPONSE_CODE, Integer.class);
        results(exchange).add(new Result(exchange.getProperty("row", Row.class), code, reply.getBody(String.class)));
    }

    private static void columns(Exchange exchange) {
        var results = results(exchange);
        exchange.getMessage().setBody(Map.of(
                "ids", results.stream().mapToLong(result -> result.row().id()).toArray(),
                "statuses", results.stream().map(Result::status).toArray(String[]::new),
                "responses", results.stream().map(Result::response).toArray(String[]::new),
                "payloads", results.stream().map(result -> result.row().payload()).toArray(String[]::new)));
    }

    @SuppressWarnings("unchecked") // Exchange properties are untyped.
    private static Queue<Result> results(Exchange exchange) {
        return exchange.getProperty("results", Queue.class);
    }
}
