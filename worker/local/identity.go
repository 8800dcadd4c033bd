package local

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"net"
	"time"
)

// ServerName is the name in an embedded server's certificate.
const ServerName = "localhost"

// Identity is a self-signed certificate and its key. An embedded server presents it and
// demands it on every port, so other users of the host, who can reach loopback, stay out.
type Identity struct {
	certificatePEM, keyPEM []byte
	pair                   tls.Certificate
}

// NewIdentity makes an identity that nobody else has.
func NewIdentity() (*Identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "requant"},
		DNSNames:    []string{ServerName},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore:   time.Now().AddDate(-1, 0, 0),
		NotAfter:    time.Now().AddDate(100, 0, 0),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	if err != nil {
		return nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	certificatePEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})
	return parseIdentity(certificatePEM, keyPEM)
}

func parseIdentity(certificatePEM, keyPEM []byte) (*Identity, error) {
	pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
	return &Identity{certificatePEM: certificatePEM, keyPEM: keyPEM, pair: pair}, err
}

// Base64 returns the PEM blocks as the server's config takes them.
func (i *Identity) Base64() (certificate, key string) {
	return base64.StdEncoding.EncodeToString(i.certificatePEM), base64.StdEncoding.EncodeToString(i.keyPEM)
}

// ClientTLS presents the identity, and trusts no server but one that has it too.
func (i *Identity) ClientTLS() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(i.pair.Leaf)
	return &tls.Config{
		Certificates: []tls.Certificate{i.pair}, RootCAs: roots, ServerName: ServerName, MinVersion: tls.VersionTLS13,
	}
}
