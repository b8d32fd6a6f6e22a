/**
 * Records CPU frequency, memory and counters inside an app, with the app's own sections and marks.
 *
 * <pre>{@code
 * try (Recording recording = Recording.builder().events("freq,mem,sw").output(file).start()) {
 *     try (Section section = Coretap.section("decode")) {
 *         decode();
 *     }
 *     Coretap.mark("first frame");
 * }
 * }</pre>
 *
 * <p>Read the file with {@code coretap report FILE --by section}. Every class may be used from any thread.
 */
package dev.coretap;
