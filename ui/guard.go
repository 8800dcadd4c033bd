package ui

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// maxRequestBytes is far more than any request needs.
const maxRequestBytes = 64 << 10

const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
	"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; " +
	"require-trusted-types-for 'script'"

// guard requires the token, and refuses requests that another site makes through the user's browser.
func (s *server) guard(next http.Handler) http.Handler {
	origins := http.NewCrossOriginProtection()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentSecurityPolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Referrer-Policy", "same-origin")
		header.Set("Cache-Control", "no-store")
		r.Body = http.MaxBytesReader(w, r.Body, maxRequestBytes)
		tokenInURL := s.isToken(r.URL.Query().Get("token"))
		switch {
		case !s.isOurHost(r.Host):
			const advice = "use the address that it printed, or add the name with --allow-host"
			fail(w, r, newProblem(http.StatusForbidden, "requant does not answer to this host name: "+advice))
		case origins.Check(r) != nil:
			fail(w, r, newProblem(http.StatusForbidden, "a request from another site may not change anything"))
		case tokenInURL && !isAPI(r):
			s.signIn(w, r)
		case tokenInURL, s.hasToken(r), strings.HasPrefix(r.URL.Path, "/assets/"):
			next.ServeHTTP(w, r)
		default:
			header.Set("WWW-Authenticate", "Bearer")
			const advice = "open the whole address that requant serve printed when it last started"
			fail(w, r, newProblem(http.StatusUnauthorized, "this needs the token: "+advice))
		}
	})
}

// isOurHost stops DNS rebinding, in which another site points its own name here. An IP address cannot be rebound.
func (s *server) isOurHost(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	_, err := netip.ParseAddr(name)
	isName := func(ours string) bool { return strings.EqualFold(ours, name) }
	return err == nil || isName("localhost") || slices.ContainsFunc(s.Hosts, isName)
}

func (s *server) isToken(given string) bool {
	return given != "" && subtle.ConstantTimeCompare([]byte(given), []byte(s.Token)) == 1
}

func (s *server) hasToken(r *http.Request) bool {
	cookie, err := r.Cookie(cookieName(r))
	bearer := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	return s.isToken(bearer) || err == nil && s.isToken(cookie.Value)
}

// cookieName keeps two servers on one host apart, since cookies ignore ports.
func cookieName(r *http.Request) string {
	return fmt.Sprintf("requant-%.4x", sha256.Sum256([]byte(r.Host)))
}

// signIn moves the token from the address into a cookie, so that it is not passed on with a link.
func (s *server) signIn(w http.ResponseWriter, r *http.Request) {
	http.SetCookie(w, &http.Cookie{
		Name: cookieName(r), Value: s.Token, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode,
	})
	query := r.URL.Query()
	query.Del("token")
	// A path that starts with two slashes would name another host.
	target := url.URL{Path: "/" + strings.TrimLeft(r.URL.Path, "/"), RawQuery: query.Encode()}
	http.Redirect(w, r, target.String(), http.StatusSeeOther)
}
